#include "fullbore/models/expert_block.h"

#include "fullbore/base/error.h"
#include "fullbore/nn/dispatch.h"

namespace fullbore {

ExpertBlock::ExpertBlock(const std::shared_ptr<const Blueprint>& blueprint, size_t layer)
    : DecoderBlock(cat("experts.", layer), blueprint) {
  const DecoderConfig::Experts& experts = config().experts;
  const Layout& layout = blueprint->position.layout;
  FULLBORE_REQUIRE(layout.ep <= experts.count, "--ep is ", layout.ep, ", but the model has only ",
                   experts.count, " experts in a layer.");
  FULLBORE_REQUIRE(layout.tp <= experts.hidden, "--tp is ", layout.tp, ", but the model has only ",
                   experts.hidden, " units in an expert.");

  const std::string scope = cat("model.layers.", layer, ".");
  norm_ = declare_stream_norm(scope + "post_attention_layernorm");
  mixture_.router = declare_router(scope + "mlp.gate.weight", layer);
  mixture_.activation = config().activation;
  for (int rank = 0; rank < layout.ep; ++rank) {
    const auto [begin, end] = nn::experts_of(rank, layout.ep, experts.count);
    for (int64_t expert = begin; expert < end; ++expert)
      mixture_.experts.push_back(declare_expert(cat(scope, "mlp.experts.", expert, "."), rank));
  }
}

nn::Router ExpertBlock::declare_router(const std::string& name, size_t layer) {
  const DecoderConfig::Experts& experts = config().experts;
  const nn::Router router{.weight = declare({.name = name,
                                             .shape = {experts.count, config().hidden},
                                             .initializer = {.deviation = config().init_deviation},
                                             .division = {.partial = true}}),
                          .chosen = experts.chosen,
                          .renormalizes = experts.renormalizes,
                          .balance_loss = experts.balance_loss,
                          .layer = config().expert_layers(static_cast<int64_t>(layer)),
                          .layers = config().expert_layers()};
  for (const nn::Metric& metric : router.metrics()) declare_metric(metric);
  return router;
}

nn::Expert ExpertBlock::declare_expert(const std::string& scope, int expert_rank) {
  const int64_t width = config().experts.hidden;
  const auto matrix = [&](const char* name, int width_dim, double deviation) {
    ParameterSpec spec{.name = scope + name,
                       .shape = {config().hidden, config().hidden},
                       .initializer = {.deviation = deviation},
                       .division = blueprint().divide(width_dim, blueprint().share_of(width))};
    spec.shape[width_dim] = width;
    spec.division.expert_rank = expert_rank;
    return declare(std::move(spec));
  };
  return {.gate = matrix("gate_proj.weight", 0, config().init_deviation),
          .up = matrix("up_proj.weight", 0, config().init_deviation),
          .down = matrix("down_proj.weight", 1, config().output_init_deviation)};
}

nn::Tensors ExpertBlock::forward(const nn::Pass& pass, const nn::Tensors& inputs) {
  const auto [x, residual] = nn::fork(pass, inputs[0], norm_);
  return {nn::mix_experts(pass, x, mixture_, residual)};
}

nn::BlockCost ExpertBlock::cost(const nn::Microbatch& typical) const {
  const DecoderConfig::Experts& experts = config().experts;
  const int64_t hidden = config().hidden;
  return cost_of(typical, hidden + experts.count + experts.chosen * (hidden + experts.hidden),
                 /*unused_weights=*/(experts.count - experts.chosen) * 3 * hidden * experts.hidden);
}

}  // namespace fullbore
