#include "fullbore/models/decoder.h"

#include <ATen/ops/arange.h>

#include <algorithm>

#include "fullbore/base/error.h"
#include "fullbore/models/decoder_block.h"
#include "fullbore/models/expert_block.h"
#include "fullbore/nn/cached_attention.h"
#include "fullbore/nn/embedding.h"
#include "fullbore/nn/functions.h"
#include "fullbore/nn/head.h"
#include "fullbore/nn/tensor_parallel.h"

namespace fullbore {
namespace {

using nn::BlockCost;
using nn::Microbatch;
using nn::Pass;
using nn::Tensor;
using nn::Tensors;
using SharedBlueprint = std::shared_ptr<const Blueprint>;

class EmbeddingBlock : public DecoderBlock {
 public:
  EmbeddingBlock(const SharedBlueprint& blueprint, std::shared_ptr<Parameter> tokens)
      : DecoderBlock("embedding", blueprint),
        tokens_{declare_table(std::move(tokens)), config().padding_token} {
    if (!config().rotary)
      positions_.table =
          declare_table(blueprint->make_table("model.embed_positions.weight", config().context));
  }

  Tensors forward(const Pass& pass, const Tensors& inputs) override {
    const Tensor& ids = inputs[0];
    Tensor x = nn::embed(pass, ids, tokens_);
    if (positions_.table != nullptr) {
      const Tensor& given = pass.microbatch.positions;
      const Tensor positions = given.defined() ? given : at::arange(ids.size(1), at::kLong).expand_as(ids);
      x = nn::add(pass, x, nn::embed(pass, positions, positions_));
    }
    x = nn::leave(pass, x);
    const kernels::Dropout dropout = dropout_at(pass, "embedding", config().dropouts.embedding);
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

// A tensor rank's heads. Ranks take whole KV heads with their query heads. Where there are too few for that,
// several ranks *share* a KV head and divide its query heads.
struct OwnHeads {
  explicit OwnHeads(const Blueprint& blueprint) {
    const DecoderConfig& config = blueprint.config;
    const int64_t ranks = blueprint.position.layout.tp;
    const int64_t rank = blueprint.position.tensor_rank();
    FULLBORE_REQUIRE(ranks <= config.kv_heads || ranks % config.kv_heads == 0, "--tp is ", ranks,
                     ", but past the model's ", config.kv_heads, " KV heads it must be a multiple of them.");
    sharers = static_cast<int>(std::max<int64_t>(1, ranks / config.kv_heads));
    kv = Extent{0, config.kv_heads}.part(rank / sharers, ranks / sharers);
    query = kv.times(config.heads / config.kv_heads).part(rank % sharers, sharers);
  }

  Extent query;
  Extent kv;
  int sharers;
};

class AttentionBlock : public DecoderBlock {
 public:
  AttentionBlock(const SharedBlueprint& blueprint, size_t layer, std::shared_ptr<Rotary> rotary)
      : DecoderBlock(cat("attention.", layer), blueprint),
        layer_(config().layers[layer]),
        own_(*blueprint),
        rotary_(std::move(rotary)) {
    const std::string scope = cat("model.layers.", layer, ".");
    const int64_t size = config().head_size;
    const auto projection = [&](const char* name, int64_t heads, const Extent& own, int sharers) {
      return declare_reader(scope + name, heads * size, own.times(size), config().biases.query_key_value,
                            sharers);
    };
    norm_ = declare_stream_norm(scope + "input_layernorm");
    inputs_ = {projection("self_attn.q_proj", config().heads, own_.query, 1),
               projection("self_attn.k_proj", config().kv_heads, own_.kv, own_.sharers),
               projection("self_attn.v_proj", config().kv_heads, own_.kv, own_.sharers)};
    if (config().norms_query_and_key) {
      query_norm_ = declare_head_norm(scope + "self_attn.q_norm");
      key_norm_ = declare_head_norm(scope + "self_attn.k_norm");
    }
    output_ = declare_writer(scope + "self_attn.o_proj", config().heads * size, own_.query.times(size),
                             config().biases.attention_output);
  }

  Tensors forward(const Pass& pass, const Tensors& inputs) override {
    const auto [x, residual] = nn::fork(pass, inputs[0], norm_);
    Tensors heads = nn::linears(pass, x, inputs_);
    for (Tensor& projected : heads) projected = projected.unflatten(-1, {-1, config().head_size});
    kernels::QueryKeyValue in{heads[0], heads[1], heads[2]};
    if (config().norms_query_and_key) {
      in.query = nn::normalize(pass, in.query, query_norm_);
      in.key = nn::normalize(pass, in.key, key_norm_);
    }
    if (rotary_) rotate(pass, in);
    const kernels::Attention attention{.scale = static_cast<float>(layer_.attention_scale),
                                       .window = layer_.window,
                                       .dropout = dropout_at(pass, "attention", config().dropouts.attention),
                                       .first_head = own_.query.begin,
                                       .positions = pass.microbatch.positions};
    const Tensor attended = (pass.cache != nullptr ? nn::attend_with_cache : nn::attend)(pass, in, attention);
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
  // With given positions the tables have a row for each token, so the sequences are turned as one.
  void rotate(const Pass& pass, kernels::QueryKeyValue& in) const {
    const Tensor& positions = pass.microbatch.positions;
    const auto [cos, sin] = positions.defined() ? rotary_->tables_at(positions, in.query.device())
                                                : rotary_->tables(in.query.size(1), in.query.device());
    for (Tensor* x : {&in.query, &in.key})
      *x = nn::rotate(pass, x->view({-1, cos.size(0), x->size(2), x->size(3)}), cos, sin).view_as(*x);
  }

  DecoderConfig::Layer layer_;
  OwnHeads own_;
  std::shared_ptr<Rotary> rotary_;
  nn::Norm norm_;
  std::vector<nn::Linear> inputs_;  // Query, key, value.
  nn::Norm query_norm_;             // If the model has them.
  nn::Norm key_norm_;
  nn::Linear output_;
};

class MlpBlock : public DecoderBlock {
 public:
  MlpBlock(const SharedBlueprint& blueprint, size_t layer) : DecoderBlock(cat("mlp.", layer), blueprint) {
    const std::string scope = cat("model.layers.", layer, ".");
    const int64_t width = config().mlp_hidden;
    const Extent own = blueprint->share_of(width);
    const bool bias = config().biases.mlp;
    norm_ = declare_stream_norm(scope + "post_attention_layernorm");
    if (config().gated_mlp) inputs_.push_back(declare_reader(scope + "mlp.gate_proj", width, own, bias));
    inputs_.push_back(declare_reader(scope + "mlp.up_proj", width, own, bias));
    output_ = declare_writer(scope + "mlp.down_proj", width, own, bias);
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
  HeadBlock(const SharedBlueprint& blueprint, std::shared_ptr<Parameter> weight)
      : DecoderBlock("head", blueprint),
        norm_(declare_stream_norm("model.norm")),
        head_{declare(std::move(weight)), config().logits_limit} {}

  Tensors forward(const Pass& pass, const Tensors& inputs) override {
    const Tensor x = nn::normalize(pass, inputs[0], norm_);
    if (pass.cache != nullptr) return {nn::last_logits(pass, x, head_)};
    return {nn::head_loss(pass, x, pass.microbatch.targets, head_)};
  }

  bool can_defer(const Microbatch& typical) const override {
    return !head_.works_in_chunks(typical.targets.numel(), blueprint().position.layout.tp);
  }

  BlockCost cost(const Microbatch& typical) const override {
    const BlockCost split = cost_of(typical, config().hidden + config().vocabulary / 2);
    if (can_defer(typical)) return split;
    return {.input = split.forward + split.input + split.weight};
  }

 private:
  nn::Norm norm_;
  nn::Head head_;
};

void check_shares(const DecoderConfig& config, int tensor_ranks) {
  for (const auto& [count, what] : {std::pair{config.heads, "attention heads"},
                                    {config.mlp_hidden, "units in an MLP"},
                                    {config.vocabulary, "tokens in its vocabulary"}}) {
    FULLBORE_REQUIRE(tensor_ranks <= count, "--tp is ", tensor_ranks, ", but the model has only ", count, " ",
                     what, ".");
  }
}

}  // namespace

nn::Model make_decoder(const DecoderConfig& config, const Position& position) {
  check_shares(config, position.layout.tp);
  FULLBORE_REQUIRE(position.layout.ep == 1 || config.expert_layers() > 0, "--ep is ", position.layout.ep,
                   ", but the model has no experts.");
  const auto blueprint = std::make_shared<const Blueprint>(Blueprint{config, position});
  const auto rotary = config.rotary ? std::make_shared<Rotary>(*config.rotary, config.head_size) : nullptr;
  const auto tokens =
      blueprint->make_table("model.embed_tokens.weight", config.vocabulary, config.padding_token);

  nn::Model model;
  model.push_back(std::make_unique<EmbeddingBlock>(blueprint, tokens));
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    model.push_back(std::make_unique<AttentionBlock>(blueprint, layer, rotary));
    if (config.layers[layer].has_experts) {
      model.push_back(std::make_unique<ExpertBlock>(blueprint, layer));
    } else {
      model.push_back(std::make_unique<MlpBlock>(blueprint, layer));
    }
  }
  model.push_back(std::make_unique<HeadBlock>(
      blueprint,
      config.tied_embeddings ? tokens : blueprint->make_table("lm_head.weight", config.vocabulary)));
  return model;
}

}  // namespace fullbore
