#include "fullbore/optim/adamw.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "support/device.h"

namespace fullbore {
namespace {

constexpr Verdict kPlainStep{.gradient_scale = 1};

// A unit with a parameter of each group, and an empty one.
struct Optimized {
  explicit Optimized(at::ScalarType dtype, const AdamWOptions& options = {})
      : runtime(testing::device(), dtype), optimizer({&unit}, options, runtime) {
    for (const Slot& slot : unit.slots()) {
      optimizer.set_master(*slot.parameter, at::full(slot.parameter->spec().shape, 1.001, at::kFloat));
    }
  }

  void fill_gradients(double value) const {
    for (const Slot& slot : unit.slots()) slot.parameter->gradient().fill_(value);
  }

  std::vector<at::Tensor> snapshot() const {
    std::vector<at::Tensor> bytes = optimizer.buffers();
    for (at::Tensor& buffer : bytes) buffer = buffer.view(at::kByte).clone();
    return bytes;
  }

  Runtime runtime;
  Parameter matrix{{.name = "matrix", .shape = {3, 70}}};
  Parameter empty{{.name = "empty", .shape = {0, 4}}};
  Parameter undecayed{{.name = "undecayed", .shape = {5}, .group = {.decays = false}}};
  Parameter slow{{.name = "slow", .shape = {5}, .group = {.lr_factor = 0.25}}};
  Unit unit{{&matrix, &empty, &undecayed, &slow}, /*tied=*/false, runtime.options(runtime.dtype)};
  AdamW optimizer;
};

TEST(AdamW, GroupsHaveTheirOwnDecayAndRate) {
  Optimized state(at::kBFloat16, {.weight_decay = 0.5});
  state.fill_gradients(3);
  state.optimizer.step(/*lr=*/0.1, kPlainStep);

  // The first step moves each element by the rate.
  const auto master = [&](const Parameter& parameter) {
    return state.optimizer.master(parameter).flatten()[-1].item<double>();
  };
  EXPECT_NEAR(master(state.matrix), 1.001 * 0.95 - 0.1, 1e-6);
  EXPECT_NEAR(master(state.undecayed), 1.001 - 0.1, 1e-6);
  EXPECT_NEAR(master(state.slow), 1.001 * 0.9875 - 0.025, 1e-6);
  EXPECT_FALSE(state.unit.gradient().any().item<bool>());
}

TEST(AdamW, ASkippedStepLeavesEveryByte) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for (const at::ScalarType moments : {at::kFloat, at::kBFloat16, at::kByte}) {
      Optimized skipping(dtype, {.moments = moments});
      Optimized steady(dtype, {.moments = moments});
      for (int step = 1; step <= 3; ++step) {
        skipping.fill_gradients(NAN);
        skipping.optimizer.step(0.1, {.skip = true});
        EXPECT_TRUE(at::cat(skipping.snapshot()).equal(at::cat(steady.snapshot())));
        for (Optimized* state : {&skipping, &steady}) {
          state->fill_gradients(step);
          state->optimizer.step(0.1, kPlainStep);
        }
      }
    }
  }
}

TEST(AdamW, APreviewShowsTheNextWeightsAndCostsOneCopyOfThem) {
  Optimized state(at::kBFloat16);
  state.fill_gradients(3);
  const at::Tensor before = at::cat(state.snapshot());
  state.optimizer.preview(0.1, kPlainStep);
  const at::Tensor previewed = state.matrix.weight().clone();

  const at::Tensor during = at::cat(state.snapshot());
  EXPECT_EQ(during.numel() - before.numel(), state.unit.weights().nbytes());
  EXPECT_TRUE(during.narrow(0, 0, before.numel()).equal(before));
  state.optimizer.step(0.1, kPlainStep);
  EXPECT_TRUE(state.matrix.weight().equal(previewed));
  EXPECT_TRUE(state.matrix.weight().is_alias_of(state.unit.weights()));
}

}  // namespace
}  // namespace fullbore
