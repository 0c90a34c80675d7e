#include "fullbore/models/decoder.h"

#include <ATen/ops/arange.h>

#include <algorithm>

#include "fullbore/base/text.h"
#include "fullbore/nn/embedding.h"
#include "fullbore/nn/functions.h"
#include "fullbore/nn/head.h"
#include "fullbore/nn/linear.h"
#include "fullbore/nn/norm.h"

namespace fullbore {
namespace {

using nn::BlockCost;
using nn::Microbatch;
using nn::Pass;
using nn::Tensor;
using nn::Tensors;

constexpr ParameterGroup kNoDecay{.decays = false};

// What a norm, an activation or a softmax costs for each element, in the FLOP of a matrix product.
constexpr double kElementCost = 60;

std::shared_ptr<Parameter> make_table(std::string name, int64_t rows, const DecoderConfig& config,
                                      int64_t zero_row = -1) {
  return std::make_shared<Parameter>(
      ParameterSpec{.name = std::move(name),
                    .shape = {rows, config.hidden},
                    .initializer = {.deviation = config.init_deviation, .zero_row = zero_row}});
}

float probability(std::optional<double> dropout) { return static_cast<float>(dropout.value_or(0)); }

// What the blocks of a decoder have in common.
class DecoderBlock : public nn::Block {
 public:
  DecoderBlock(std::string name, std::shared_ptr<const DecoderConfig> config)
      : Block(std::move(name)), config_(std::move(config)) {}

 protected:
  const DecoderConfig& config() const { return *config_; }

  nn::Linear declare_linear(const std::string& name, int64_t in, int64_t out, bool bias, double deviation) {
    return {.weight = declare(
                {.name = name + ".weight", .shape = {out, in}, .initializer = {.deviation = deviation}}),
            .bias = bias ? declare_bias(name, out) : nullptr};
  }

  nn::Norm declare_norm(const std::string& name, int64_t size) {
    return {.kind = config().norm,
            .eps = static_cast<float>(config().norm_eps),
            .weight = declare(
                {.name = name + ".weight", .shape = {size}, .initializer = {.mean = 1}, .group = kNoDecay}),
            .bias = config().norm == kernels::NormKind::Layer ? declare_bias(name, size) : nullptr};
  }

  // residual + dropout(layer(x))
  Tensor write_back(const Pass& pass, const Tensor& x, const nn::Linear& layer,
                    const Tensor& residual) const {
    const kernels::Dropout dropout =
        nn::dropout_at(pass, "residual", probability(config().dropouts.residual));
    if (dropout.probability == 0) return nn::linear(pass, x, layer, residual);
    return nn::dropout(pass, nn::linear(pass, x, layer), dropout, residual);
  }

  // Of the block's matrices, and of passes over `elements` values a token in F and in I.
  BlockCost cost_of(const Microbatch& microbatch, int64_t elements) const {
    const auto tokens = static_cast<double>(microbatch.targets.numel());
    double products = 0;
    for (const auto& parameter : parameters())
      products += 2 * tokens * static_cast<double>(parameter->spec().numel());
    const double passes = kElementCost * tokens * static_cast<double>(elements);
    return {.forward = products + passes, .input = products + passes, .weight = products};
  }

 private:
  Parameter* declare_bias(const std::string& layer, int64_t size) {
    return declare({.name = layer + ".bias", .shape = {size}, .group = kNoDecay});
  }

  std::shared_ptr<const DecoderConfig> config_;
};

class EmbeddingBlock : public DecoderBlock {
 public:
  EmbeddingBlock(const std::shared_ptr<const DecoderConfig>& config, std::shared_ptr<Parameter> tokens)
      : DecoderBlock("embedding", config), tokens_{declare(std::move(tokens)), config->padding_token} {
    if (!config->rotary)
      positions_.table = declare(make_table("model.embed_positions.weight", config->context, *config));
  }

  Tensors forward(const Pass& pass, const Tensors& inputs) override {
    const Tensor& ids = inputs[0];
    Tensor x = nn::embed(pass, ids, tokens_);
    if (positions_.table != nullptr) {
      x = nn::add(pass, x, nn::embed(pass, at::arange(ids.size(1), at::kLong).expand_as(ids), positions_));
    }
    const kernels::Dropout dropout =
        nn::dropout_at(pass, "embedding", probability(config().dropouts.embedding));
    return {dropout.probability > 0 ? nn::dropout(pass, x, dropout) : x};
  }

  BlockCost cost(const Microbatch& typical) const override {
    const double copy = kElementCost * static_cast<double>(typical.targets.numel() * config().hidden);
    return {.forward = copy, .weight = copy};
  }

 private:
  nn::Embedding tokens_;
  nn::Embedding positions_;
};

class AttentionBlock : public DecoderBlock {
 public:
  AttentionBlock(const std::shared_ptr<const DecoderConfig>& config, size_t layer,
                 std::shared_ptr<Rotary> rotary)
      : DecoderBlock(cat("attention.", layer), config),
        layer_(config->layers[layer]),
        rotary_(std::move(rotary)) {
    const std::string scope = cat("model.layers.", layer, ".");
    const auto projection = [&](const char* name, int64_t heads) {
      return declare_linear(scope + name, config->hidden, heads * config->head_size,
                            config->biases.query_key_value, config->init_deviation);
    };
    norm_ = declare_norm(scope + "input_layernorm", config->hidden);
    inputs_ = {projection("self_attn.q_proj", config->heads),
               projection("self_attn.k_proj", config->kv_heads),
               projection("self_attn.v_proj", config->kv_heads)};
    if (config->norms_query_and_key) {
      query_norm_ = declare_norm(scope + "self_attn.q_norm", config->head_size);
      key_norm_ = declare_norm(scope + "self_attn.k_norm", config->head_size);
    }
    output_ = declare_linear(scope + "self_attn.o_proj", config->heads * config->head_size, config->hidden,
                             config->biases.attention_output, config->output_init_deviation);
  }

  Tensors forward(const Pass& pass, const Tensors& inputs) override {
    const auto [x, residual] = nn::fork(pass, inputs[0], norm_);
    Tensors heads = nn::linears(pass, x, inputs_);
    for (Tensor& projected : heads) projected = projected.unflatten(-1, {-1, config().head_size});
    const Tensor attended = nn::attend(
        pass, {position(pass, heads[0], query_norm_), position(pass, heads[1], key_norm_), heads[2]},
        {.scale = static_cast<float>(layer_.attention_scale),
         .window = layer_.window,
         .dropout = nn::dropout_at(pass, "attention", probability(config().dropouts.attention))});
    return {write_back(pass, attended.flatten(-2), output_, residual)};
  }

  BlockCost cost(const Microbatch& typical) const override {
    const int64_t half = typical.targets.size(1) / 2;
    const int64_t scores = config().heads * (layer_.window > 0 ? std::min(half, layer_.window) : half);
    const auto product = static_cast<double>(2 * typical.targets.numel() * scores * config().head_size);
    BlockCost cost = cost_of(typical, 2 * config().hidden + scores);
    cost.forward += 2 * product;
    cost.input += 5 * product;
    return cost;
  }

 private:
  // Readies a query or a key.
  Tensor position(const Pass& pass, Tensor x, const std::optional<nn::Norm>& norm) const {
    if (norm) x = nn::normalize(pass, x, *norm);
    if (!rotary_) return x;
    const auto [cos, sin] = rotary_->tables(x.size(1), x.device());
    return nn::rotate(pass, x, cos, sin);
  }

  DecoderConfig::Layer layer_;
  std::shared_ptr<Rotary> rotary_;
  nn::Norm norm_;
  std::vector<nn::Linear> inputs_;  // Query, key, value.
  std::optional<nn::Norm> query_norm_;
  std::optional<nn::Norm> key_norm_;
  nn::Linear output_;
};

class MlpBlock : public DecoderBlock {
 public:
  MlpBlock(const std::shared_ptr<const DecoderConfig>& config, size_t layer)
      : DecoderBlock(cat("mlp.", layer), config) {
    const std::string scope = cat("model.layers.", layer, ".");
    const auto widening = [&](const char* name) {
      return declare_linear(scope + name, config->hidden, config->mlp_hidden, config->biases.mlp,
                            config->init_deviation);
    };
    norm_ = declare_norm(scope + "post_attention_layernorm", config->hidden);
    if (config->gated_mlp) inputs_.push_back(widening("mlp.gate_proj"));
    inputs_.push_back(widening("mlp.up_proj"));
    output_ = declare_linear(scope + "mlp.down_proj", config->mlp_hidden, config->hidden, config->biases.mlp,
                             config->output_init_deviation);
  }

  Tensors forward(const Pass& pass, const Tensors& inputs) override {
    const auto [x, residual] = nn::fork(pass, inputs[0], norm_);
    const Tensors wide = nn::linears(pass, x, inputs_);
    const Tensor active =
        nn::activate(pass, config().activation, wide[0], config().gated_mlp ? wide[1] : Tensor());
    return {write_back(pass, active, output_, residual)};
  }

  BlockCost cost(const Microbatch& typical) const override {
    return cost_of(typical, config().hidden + config().mlp_hidden);
  }

 private:
  nn::Norm norm_;
  std::vector<nn::Linear> inputs_;  // Gate and up, or up alone.
  nn::Linear output_;
};

class HeadBlock : public DecoderBlock {
 public:
  HeadBlock(const std::shared_ptr<const DecoderConfig>& config, std::shared_ptr<Parameter> weight)
      : DecoderBlock("head", config),
        norm_(declare_norm("model.norm", config->hidden)),
        head_{declare(std::move(weight)), config->logits_limit} {}

  Tensors forward(const Pass& pass, const Tensors& inputs) override {
    return {nn::head_loss(pass, nn::normalize(pass, inputs[0], norm_), pass.microbatch.targets, head_)};
  }

  BlockCost cost(const Microbatch& typical) const override {
    const BlockCost split = cost_of(typical, config().hidden + config().vocabulary / 2);
    if (!head_.works_in_chunks(typical.targets.numel())) return split;
    return {.input = split.forward + split.input + split.weight};
  }

 private:
  nn::Norm norm_;
  nn::Head head_;
};

}  // namespace

nn::Model make_decoder(const DecoderConfig& config) {
  const auto shared = std::make_shared<const DecoderConfig>(config);
  const auto rotary = config.rotary ? std::make_shared<Rotary>(*config.rotary, config.head_size) : nullptr;
  const auto tokens =
      make_table("model.embed_tokens.weight", config.vocabulary, config, config.padding_token);

  nn::Model model;
  model.push_back(std::make_unique<EmbeddingBlock>(shared, tokens));
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    model.push_back(std::make_unique<AttentionBlock>(shared, layer, rotary));
    model.push_back(std::make_unique<MlpBlock>(shared, layer));
  }
  model.push_back(std::make_unique<HeadBlock>(
      shared, config.tied_embeddings ? tokens : make_table("lm_head.weight", config.vocabulary, config)));
  return model;
}

}  // namespace fullbore
