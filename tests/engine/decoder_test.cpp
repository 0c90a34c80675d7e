#include "fullbore/models/decoder.h"

#include "engine/tiny_runs.h"

namespace fullbore::testing {
namespace {

// Two KV heads on four ranks, norms on each head and on the stream, and biases on every layer.
TEST(TensorParallel, RanksThatShareAParameterKeepItIdentical) {
  const DecoderConfig config{.vocabulary = kVocabulary + 1,
                             .hidden = 16,
                             .mlp_hidden = 18,
                             .heads = 4,
                             .kv_heads = 2,
                             .head_size = 8,
                             .layers = {{}, {}},
                             .rotary = RotaryConfig{},
                             .norms_query_and_key = true,
                             .biases = {true, true, true}};
  for (const bool sp : {false, true}) {
    std::array<std::map<std::string, at::Tensor>, 4> masters;
    const EngineOptions options{.layout = {.tp = 4, .sp = sp},
                                .microbatches = 3,
                                .schedule = {.kind = "zb-h1"},
                                .offload = kOffloadAll,
                                .stress = kStress};
    on_ranks(options, [&](const EngineOptions& ready, const World& world) {
      Engine engine(make_decoder(config, {ready.layout, world.rank}), tiny_batch(1, 1).microbatches[0], ready,
                    world);
      for (int step = 1; step <= 3; ++step) engine.step(tiny_batch(step, 3));
      for (const char* ending : {"norm.weight", "o_proj.bias", "k_proj.weight"})
        masters.at(world.rank)[ending] = masters_of(engine, ending);
    });
    for (int rank = 1; rank < 4; ++rank) {
      for (const auto& [ending, values] : masters.at(rank))
        EXPECT_EQ(values.equal(masters[0][ending]), ending != "k_proj.weight" || rank == 1) << ending << rank;
    }
  }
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
