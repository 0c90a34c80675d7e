#include "fullbore/models/decoder.h"

#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "engine/tiny_runs.h"
#include "fullbore/base/text.h"

namespace fullbore::testing {
namespace {

DecoderConfig wide_config() {
  return {.vocabulary = 1000,
          .hidden = 256,
          .mlp_hidden = 512,
          .heads = 4,
          .kv_heads = 2,
          .head_size = 64,
          .layers = {{}, {}},
          .rotary = RotaryConfig{},
          .tied_embeddings = true};
}

// Sees what torch's allocators do on this thread, while it lives.
class Allocations {
 public:
  int64_t held() const { return log_->held; }
  int64_t largest() const { return log_->largest; }

 private:
  struct Log : c10::MemoryReportingInfoBase {
    void reportMemoryUsage(void*, int64_t bytes, size_t, size_t, c10::Device) override {
      held += bytes;
      largest = std::max(largest, bytes);
    }
    bool memoryProfilingEnabled() const override { return true; }

    int64_t held = 0;
    int64_t largest = 0;
  };

  std::shared_ptr<Log> log_ = std::make_shared<Log>();
  c10::DebugInfoGuard guard_{c10::DebugInfoKind::PROFILER_STATE, log_};
};

TEST(Memory, StateTakesSixteenBytesAParameterOrTen) {
  for (const auto& [moments, most] :
       {std::pair{at::kFloat, 16.1}, {at::kBFloat16, 12.1}, {at::kByte, 10.2}}) {
    nn::Model model = make_decoder(wide_config());
    double parameters = 0;
    for (const Parameter* parameter : nn::parameters_of(model))
      parameters += static_cast<double>(parameter->spec().numel());
    const Batch batch = tiny_batch(1, 1);

    const Allocations allocations;
    Engine engine(std::move(model), batch.microbatches[0],
                  {.device = device(), .dtype = at::kBFloat16, .adamw = {.moments = moments}}, {});
    engine.step(batch);
    const double bytes =
        static_cast<double>(allocations.held() - engine.parameters().tied_row_bytes()) / parameters;
    RecordProperty(cat("bytes_with_", moments), cat(bytes));
    EXPECT_LE(bytes, most);
    EXPECT_GE(bytes, std::floor(most));
    EXPECT_LE(engine.parameters().tied_row_bytes(), 2 * batch.tokens * wide_config().hidden * 4);
  }
}

TEST(Memory, LaterStepsAllocateNothingLarge) {
  if (!device().is_cpu()) GTEST_SKIP() << "The pool is for CPUs.";
  const Batch batch = tiny_batch(1, 4);
  Engine engine(make_decoder(wide_config()), batch.microbatches[0],
                {.dtype = at::kBFloat16, .microbatches = 4}, {});
  engine.step(batch);
  const int64_t buffers = engine.pool().system_allocations();

  const Allocations allocations;
  for (int step = 0; step < 3; ++step) engine.step(batch);
  EXPECT_EQ(engine.pool().system_allocations(), buffers);
  EXPECT_LT(allocations.largest(), 1024);  // Less than the gradient of one norm.
}

TEST(Rotary, LatePositionsHaveFp32Angles) {
  const auto [cos, sin] = Rotary({}, /*head_size=*/8).tables(32768, device());
  for (int pair = 0; pair < 4; ++pair) {
    const double angle = 32767 * std::pow(10000.0, -pair / 4.0);
    EXPECT_NEAR(cos[32767][pair].item<double>(), std::cos(angle), 1e-3);
    EXPECT_NEAR(sin[32767][pair].item<double>(), std::sin(angle), 1e-3);
  }
}

}  // namespace
}  // namespace fullbore::testing
