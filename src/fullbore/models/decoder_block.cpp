#include "fullbore/models/decoder_block.h"

#include "fullbore/nn/functions.h"

namespace fullbore {

Division Blueprint::divide(int dim, const Extent& own, int sharers) const {
  if (position.layout.tp == 1) return {};
  return {.slice = Slice{dim, own.begin, own.end}, .sharers = sharers, .partial = true};
}

std::shared_ptr<Parameter> Blueprint::make_table(std::string name, int64_t rows, int64_t zero_row) const {
  return std::make_shared<Parameter>(
      ParameterSpec{.name = std::move(name),
                    .shape = {rows, config.hidden},
                    .initializer = {.deviation = config.init_deviation, .zero_row = zero_row},
                    .division = divide(0, share_of(rows))});
}

nn::Split DecoderBlock::if_parallel(nn::Split split) const {
  return blueprint_->position.layout.tp > 1 ? split : nn::Split::None;
}

nn::Linear DecoderBlock::declare_reader(const std::string& name, int64_t outputs, const Extent& own,
                                        bool bias, int sharers) {
  const Division division = blueprint_->divide(0, own, sharers);
  return {.weight = declare({.name = name + ".weight",
                             .shape = {outputs, config().hidden},
                             .initializer = {.deviation = config().init_deviation},
                             .division = division}),
          .bias = bias ? declare_bias(name, outputs, division) : nullptr,
          .split = if_parallel(nn::Split::Outputs)};
}

nn::Linear DecoderBlock::declare_writer(const std::string& name, int64_t inputs, const Extent& own,
                                        bool bias) {
  return {.weight = declare({.name = name + ".weight",
                             .shape = {config().hidden, inputs},
                             .initializer = {.deviation = config().output_init_deviation},
                             .division = blueprint_->divide(1, own)}),
          .bias = bias ? declare_bias(name, config().hidden, {}) : nullptr,
          .split = if_parallel(nn::Split::Inputs)};
}

// Under sequence parallelism each rank sees only some tokens.
nn::Norm DecoderBlock::declare_stream_norm(const std::string& name) {
  return declare_norm(name, config().hidden, {.partial = blueprint_->position.layout.sp});
}

// Each rank sees only some heads.
nn::Norm DecoderBlock::declare_head_norm(const std::string& name) {
  return declare_norm(name, config().head_size, {.partial = true});
}

nn::Norm DecoderBlock::declare_norm(const std::string& name, int64_t size, const Division& division) {
  return {.kind = config().norm,
          .eps = static_cast<float>(config().norm_eps),
          .weight = declare({.name = name + ".weight",
                             .shape = {size},
                             .initializer = {.mean = 1},
                             .decays = false,
                             .division = division}),
          .bias = config().norm == kernels::NormKind::Layer ? declare_bias(name, size, division) : nullptr};
}

Parameter* DecoderBlock::declare_bias(const std::string& layer, int64_t size, const Division& division) {
  return declare({.name = layer + ".bias", .shape = {size}, .decays = false, .division = division});
}

kernels::Dropout DecoderBlock::dropout_at(const nn::Pass& pass, std::string_view site,
                                          std::optional<double> probability) {
  return nn::dropout_at(pass, site, static_cast<float>(probability.value_or(0)));
}

nn::Tensor DecoderBlock::write_back(const nn::Pass& pass, const nn::Tensor& x, const nn::Linear& layer,
                                    const nn::Tensor& residual) const {
  const kernels::Dropout dropout = dropout_at(pass, "residual", config().dropouts.residual);
  if (dropout.probability == 0) return nn::linear(pass, x, layer, residual);
  return nn::dropout(pass, nn::linear(pass, x, layer), dropout, residual);
}

nn::BlockCost DecoderBlock::cost_of(const nn::Microbatch& microbatch, int64_t elements,
                                    int64_t unused_weights) const {
  const auto tokens = static_cast<double>(microbatch.targets.numel());
  int64_t weights = -unused_weights;
  for (const auto& parameter : parameters()) weights += parameter->spec().numel();
  const double products = 2 * tokens * static_cast<double>(weights);
  const double passes = kElementCost * tokens * static_cast<double>(elements);
  return {.forward = products + passes, .input = products + passes, .weight = products};
}

}  // namespace fullbore
