#include <cstdint>
#include <ios>

#include "kernels/optimizer_support.h"

namespace fullbore::kernels::optimizer_testing {
namespace {

Tensor floats_with_bits(const Tensor& bits) { return bits.to(at::kInt).view(at::kFloat).to(device()); }

bool is_nan(uint32_t bits) { return (bits & 0x7fffffffU) > 0x7f800000; }

uint32_t nearest_even(uint32_t bits) {
  const uint32_t upper = bits / 0x10000;
  const uint32_t lower = bits % 0x10000;
  return lower > 0x8000 || (lower == 0x8000 && upper % 2 == 1) ? upper + 1 : upper;
}

::testing::AssertionResult splits_and_joins(const OptimizerKernels& kernels, const AdamWState& state,
                                            const Tensor& master) {
  kernels.store_master(master, state);
  const std::array on_host{master.cpu(), state.weights.cpu(), master_of(kernels, state).cpu()};
  const auto* given = static_cast<const uint32_t*>(on_host[0].data_ptr());
  const auto* weights = static_cast<const uint16_t*>(on_host[1].data_ptr());
  const auto* joined = static_cast<const uint32_t*>(on_host[2].data_ptr());
  for (int64_t i = 0, count = master.numel(); i < count; ++i) {
    if (is_nan(given[i]) ? is_nan(uint32_t{weights[i]} << 16U) && is_nan(joined[i])
                         : weights[i] == nearest_even(given[i]) && joined[i] == given[i]) {
      continue;
    }
    return ::testing::AssertionFailure()
           << (::testing::Message() << std::hex << given[i] << " has the weight " << weights[i]
                                    << " and came back as " << joined[i]);
  }
  return ::testing::AssertionSuccess();
}

// Slow; run it with --gtest_also_run_disabled_tests.
TEST(SharedMasterSweep, DISABLED_SplitsAndJoinsEveryPattern) {
  constexpr int64_t kChunk = 0x10000;
  const Tensor lower = at::arange(kChunk, at::kInt);
  const AdamWState state = new_state(tuned(), shared(at::kByte), floats_with_bits(lower));
  for (int64_t upper = -0x8000; upper < 0x8000; ++upper) {
    ASSERT_TRUE(splits_and_joins(tuned(), state, floats_with_bits(lower + upper * kChunk)));
  }
}

class SharedMaster : public ::testing::TestWithParam<at::ScalarType> {
 protected:
  // Halfway between two bf16s, of which the nearer to zero is even for about half of them.
  static Tensor ties(int64_t count) {
    return floats_with_bits(noise(count, 0).to(at::kBFloat16).to(at::kFloat).view(at::kInt) + 0x8000);
  }
};

// Every upper half, so every tie, both infinities, the numbers that round to them, and each edge of the NaNs.
TEST_P(SharedMaster, SplitsAndJoinsEveryEdge) {
  const Tensor upper = at::arange(-0x8000, 0x8000, at::kInt).unsqueeze(1) * 0x10000;
  const Tensor lower = at::tensor({0, 1, 0x35a7, 0x7fff, 0x8000, 0x8001, 0xffff}, at::kInt);
  const Tensor master = floats_with_bits((upper + lower).flatten());
  for_each_back_end([&](const OptimizerKernels& kernels) {
    const AdamWState state = new_state(kernels, shared(GetParam()), master.roll(1));
    EXPECT_TRUE(splits_and_joins(kernels, state, master));
  });
}

TEST_P(SharedMaster, IsStoredWithoutChangingTheMoments) {
  for_each_back_end([&](const OptimizerKernels& kernels) {
    const AdamWState state = new_state(kernels, shared(GetParam()), noise(kTile, 1));
    kernels.update(noise(kTile, 2), step_number(1), state);
    const AdamWState before = copy_of(state);
    EXPECT_TRUE(splits_and_joins(kernels, state, ties(kTile)));
    EXPECT_TRUE(same_bits(state.first.values, before.first.values));
    EXPECT_TRUE(second_magnitudes(state).equal(second_magnitudes(before)));
  });
}

TEST_P(SharedMaster, GivesTheBitsOfASeparateOne) {
  constexpr int64_t kCount = 64 * kTile;
  // Every fourth tile never gets a gradient, and neither do some elements of the others.
  const Tensor index = at::arange(kCount, device());
  const Tensor live = (index.remainder(4 * kTile) >= kTile) & (index.remainder(19) != 0);
  for_each_back_end([&](const OptimizerKernels& kernels) {
    const AdamWState joined = new_state(kernels, shared(GetParam()), ties(kCount));
    const AdamWState apart = new_state(kernels, separate(GetParam()), ties(kCount));
    int64_t live_ties = 0;
    for (int64_t n = 1; n <= 200; ++n) {
      AdamWStep step = step_number(n);
      step.gradient_scale = n % 7 == 0 ? 0.37F : 1;
      // Until decay begins, the ties among the idle elements have to last under a zero moment.
      if (n <= 100) step.weight_decay = 0;
      const Tensor gradient = noise(kCount, n) * live;
      kernels.update(gradient, step, joined);
      kernels.update(gradient, step, apart);
      ASSERT_TRUE(same_bits(master_of(kernels, joined), apart.master)) << "at step " << n;
      ASSERT_TRUE(same_bits(joined.weights, apart.weights)) << "at step " << n;
      live_ties += (((apart.master.view(at::kInt) & 0x1ffff) == 0x8000) & live).sum().item<int64_t>();
    }
    EXPECT_GT(live_ties, 0);
    EXPECT_TRUE(same_bits(joined.first.values, apart.first.values));
    EXPECT_TRUE(second_magnitudes(joined).equal(second_magnitudes(apart)));
  });
}

INSTANTIATE_TEST_SUITE_P(, SharedMaster, ::testing::ValuesIn(kMomentTypes),
                         [](const auto& info) { return c10::toString(info.param); });

}  // namespace
}  // namespace fullbore::kernels::optimizer_testing
