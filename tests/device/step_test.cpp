// The step on a device that is not the host.

#include "device/mock_gpu.h"
#include "engine/tiny_runs.h"
#include "fullbore/memory/stream.h"
#include "fullbore/models/decoder.h"

namespace fullbore::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::ElementsAreArray;
using ::testing::IsEmpty;
using ::testing::Matcher;
using ::testing::MatchesRegex;

constexpr int kMicrobatches = 3;
constexpr int kSteps = 3;

class OnMockGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (at::hasCUDA()) GTEST_SKIP() << "torch takes pinned memory from CUDA where it can";
    mock_gpu();
    take_host_waits();
  }
};

TEST_F(OnMockGpu, EveryWayToWaitIsSeen) {
  const at::Tensor x = upload(at::arange(4), mock_gpu()) * 2;
  EXPECT_THAT(take_host_waits(), IsEmpty());
  EXPECT_TRUE(x.cpu().equal(at::arange(0, 8, 2)));
  EXPECT_EQ(x.sum().item<int64_t>(), 12);
  EXPECT_EQ(x.nonzero().size(0), 3);
  x.copy_(at::arange(4));
  synchronize(mock_gpu());
  EXPECT_THAT(take_host_waits(), ElementsAre("read Long[4]", "aten::_local_scalar_dense", "aten::nonzero",
                                             "write Long[4]", "wait for a stream"));
  EXPECT_THROW(x + at::arange(4), c10::Error);
}

// Between them, they have every layer.
DecoderConfig like_qwen(bool has_experts) {
  return {.vocabulary = kVocabulary,
          .hidden = 16,
          .mlp_hidden = 24,
          .heads = 4,
          .kv_heads = 2,
          .head_size = 8,
          .layers = {{.window = 3}, {.has_experts = has_experts}},
          .rotary = RotaryConfig{},
          .norms_query_and_key = true,
          .experts = {.count = 4, .chosen = 2, .hidden = 8, .balance_loss = 0.01}};
}

DecoderConfig like_gpt2() {
  return {.vocabulary = kVocabulary,
          .hidden = 16,
          .mlp_hidden = 24,
          .heads = 2,
          .kv_heads = 2,
          .head_size = 8,
          .context = 32,
          .layers = {{}, {}},
          .norm = kernels::NormKind::Layer,
          .activation = kernels::Activation::GeluTanh,
          .gated_mlp = false,
          .biases = {true, true, true},
          .dropouts = {0.1, 0.1, 0.1},
          .tied_embeddings = true,
          .logits_limit = 0};
}

// The first microbatch is packed with documents.
Batch packed_batch(int64_t step, const Mesh& mesh) {
  Batch batch = tiny_batch(step, kMicrobatches, mesh.replica(), mesh.layout.dp);
  nn::Microbatch& packed = batch.microbatches[0];
  packed.positions = at::arange(packed.targets.size(1)).remainder(2).repeat({2, 1});
  return batch;
}

struct Steps {
  std::vector<double> figures;  // The loss and the norm of each.
  std::vector<std::vector<std::string>> waits;
};

Steps train_on(at::Device device, const DecoderConfig& config, const EngineOptions& options) {
  Steps steps;
  on_ranks(options, [&](EngineOptions ready, const World& world) {
    ready.device = device;
    ready.stress.reference_kernels = true;
    Engine engine(make_decoder(config, {ready.layout, world.rank}), tiny_batch(1, 1).microbatches[0], ready,
                  world);
    take_host_waits();
    for (int step = 1; step <= kSteps; ++step) {
      const Batch next = packed_batch(step + 1, engine.mesh());
      const StepResult result =
          engine.step(packed_batch(step, engine.mesh()), step < kSteps ? &next : nullptr);
      if (world.rank > 0) continue;
      steps.figures.insert(steps.figures.end(), {result.loss, result.grad_norm});
      steps.waits.push_back(take_host_waits());
    }
  });
  return steps;
}

Steps train_as_the_cpu_does(const DecoderConfig& config, const EngineOptions& options) {
  Steps steps = train_on(mock_gpu(), config, options);
  EXPECT_EQ(steps.figures, train_on(at::kCPU, config, options).figures);
  EXPECT_EQ(steps.waits.size(), kSteps);
  return steps;
}

// The counters that hold the loss and the norm.
Matcher<std::string> reads_the_totals() { return MatchesRegex(R"(read Long\[[0-9]{3}\])"); }

TEST_F(OnMockGpu, OnlyItsTotalsLeaveAStep) {
  const EngineOptions plain{.dtype = at::kHalf, .microbatches = kMicrobatches};
  const EngineOptions frugal{
      .dtype = at::kBFloat16,
      .microbatches = kMicrobatches,
      .schedule = {.kind = "zb-v", .recompute = true, .post_validation = PostValidation::On},
      .sharding = {.zero = 3, .each_microbatch = true},
      .offload = kOffloadAll,
      .adamw = {.moments = at::kByte},
      .clip = 0};
  for (const DecoderConfig& config : {like_qwen(/*has_experts=*/false), like_gpt2()}) {
    for (const EngineOptions& options : {plain, frugal}) {
      for (const auto& waits : train_as_the_cpu_does(config, options).waits)
        EXPECT_THAT(waits, ElementsAre(reads_the_totals()));
    }
  }
}

TEST_F(OnMockGpu, ALayerOfExpertsAddsItsCountsForEachMicrobatch) {
  std::vector<Matcher<std::string>> expected(kMicrobatches, "read Long[1, 4]");
  expected.push_back(reads_the_totals());
  for (const auto& waits : train_as_the_cpu_does(like_qwen(true), {.microbatches = kMicrobatches}).waits)
    EXPECT_THAT(waits, ElementsAreArray(expected));
}

// Threads talk through the host's memory, as ranks do that share a GPU, so their waits say nothing of NCCL.
TEST_F(OnMockGpu, RanksKeepHostAndDeviceApart) {
  EngineOptions options{.dtype = at::kBFloat16,
                        .layout = {.pp = 2, .dp = 2},
                        .microbatches = kMicrobatches,
                        .schedule = {.kind = "zb-h1"},
                        .sharding = {.zero = 3, .each_microbatch = true, .in_order = true},
                        .offload = kOffloadAll};
  train_as_the_cpu_does(like_gpt2(), options);
  options.layout = {.dp = 2, .tp = 2, .sp = true, .ep = 2};
  options.sharding = {.zero = 1};
  train_as_the_cpu_does(like_qwen(/*has_experts=*/true), options);
}

}  // namespace
}  // namespace fullbore::testing
