#include <cmath>
#include <limits>

#include "kernels/optimizer_support.h"

namespace fullbore::kernels::optimizer_testing {
namespace {

class Moments : public ::testing::TestWithParam<at::ScalarType> {
 protected:
  static AdamWState one_tile(const OptimizerKernels& kernels) {
    return new_state(kernels, plain(GetParam()), noise(kTile, 0));
  }
};

// Rounded to nearest, these would not move at all: each step takes a thousandth off.
TEST_P(Moments, DecayInStepsFarBelowTheirLastPlace) {
  constexpr int kSteps = 500;
  constexpr double kBeta = 0.999;
  for_each_back_end([&](const OptimizerKernels& kernels) {
    const AdamWState state = one_tile(kernels);
    AdamWStep step = step_number(1);
    step.beta1 = step.beta2 = 0;
    const Tensor start = at::linspace(0.3, 0.9, kTile, device());
    kernels.update(start, step, state);
    step.beta1 = step.beta2 = kBeta;
    // One element keeps its gradient, so that a shared scale cannot do the decaying.
    const Tensor steady = (at::arange(kTile, device()) == 0).to(at::kFloat);
    for (step.number = 2; step.number < 2 + kSteps; ++step.number) kernels.update(steady, step, state);
    const double decay = std::pow(kBeta, kSteps);
    EXPECT_LT(relative_error(first_magnitudes(state).slice(0, 1), start.slice(0, 1) * decay), 0.05);
    EXPECT_LT(relative_error(second_magnitudes(state).slice(0, 1), start.slice(0, 1).square() * decay), 0.1);
  });
}

TEST_P(Moments, NeverHaveAZeroSecondUnderALiveFirst) {
  for_each_back_end([&](const OptimizerKernels& kernels) {
    // From sizes whose squares underflow up to 1, all in one tile and then tile by tile.
    for (const int64_t tiles : {1, 32}) {
      const Tensor sizes = at::logspace(-25, 0, tiles * kTile, 10, device());
      const AdamWState state = new_state(kernels, plain(GetParam()), at::zeros_like(sizes));
      for (int64_t n = 1; n <= 20; ++n) {
        kernels.update(sizes * noise(sizes.numel(), n), step_number(n), state);
        ASSERT_FALSE(((first_magnitudes(state) > 0) & (second_magnitudes(state) == 0)).any().item<bool>());
      }
      EXPECT_LT(state.weights.abs().max().item<float>(), 20 * step_number(1).lr);
    }
  });
}

TEST_P(Moments, FadeToZeroAndNeverBecomeDenormal) {
  for_each_back_end([&](const OptimizerKernels& kernels) {
    const AdamWState state = one_tile(kernels);
    AdamWStep step = step_number(1);
    step.beta1 = 0.3;
    step.beta2 = 0.4;
    kernels.update(noise(kTile, 1), step, state);
    for (step.number = 2; step.number < 110; ++step.number) {
      kernels.update(at::zeros({kTile}, device()), step, state);
      const Tensor values = at::cat({state.first.values, state.second.values}).to(at::kFloat).abs();
      ASSERT_FALSE(((values > 0) & (values < std::numeric_limits<float>::min())).any().item<bool>());
    }
    EXPECT_FALSE(first_magnitudes(state).any().item<bool>());
    EXPECT_FALSE(second_magnitudes(state).any().item<bool>());
  });
}

INSTANTIATE_TEST_SUITE_P(, Moments, ::testing::ValuesIn(kMomentTypes),
                         [](const auto& info) { return c10::toString(info.param); });

}  // namespace
}  // namespace fullbore::kernels::optimizer_testing
