#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <ranges>
#include <vector>

#include "fullbore/comm/layout.h"
#include "fullbore/kernels/kernels.h"
#include "fullbore/models/rotary.h"
#include "fullbore/nn/block.h"

namespace fullbore {

struct DecoderConfig {
  struct Layer {
    double attention_scale = 1;
    int64_t window = 0;        // 0 is none.
    bool has_experts = false;  // In place of an MLP.
  };

  // Of each layer that has them. See nn::Router.
  struct Experts {
    int64_t count = 0;
    int64_t chosen = 0;
    int64_t hidden = 0;
    bool renormalizes = true;
    double balance_loss = 0;
  };

  struct Biases {
    bool query_key_value = false;
    bool attention_output = false;
    bool mlp = false;
  };

  // None for a place where the model has no dropout.
  struct Dropouts {
    std::optional<double> embedding;
    std::optional<double> attention;
    std::optional<double> residual;
  };

  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t mlp_hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t context = 0;
  std::vector<Layer> layers;

  std::optional<RotaryConfig> rotary;  // Without it, positions are learned, and end at `context`.
  kernels::NormKind norm = kernels::NormKind::Rms;
  double norm_eps = 1e-6;
  bool norms_query_and_key = false;
  kernels::Activation activation = kernels::Activation::Silu;
  bool gated_mlp = true;
  Experts experts;
  Biases biases;
  Dropouts dropouts;
  bool tied_embeddings = false;
  int64_t padding_token = -1;

  double init_deviation = 0.02;
  double output_init_deviation = 0.02;  // Of the layers that write to the residual stream.

  int64_t logits_limit = int64_t{32} << 20;  // See nn::Head.

  // How many layers have experts, of the first so many.
  int64_t expert_layers(int64_t first = INT64_MAX) const {
    return std::ranges::count_if(layers | std::views::take(first), &Layer::has_experts);
  }
};

// The embedding, an attention block and an MLP or experts for each layer, and the head. Parameters have the
// names that they have in the files of Llama and Qwen3-MoE. A microbatch's input and its targets are token
// ids [B, S], int64 on the host. The model is divided for a rank at that position.
nn::Model make_decoder(const DecoderConfig& config, const Position& position = {});

}  // namespace fullbore
