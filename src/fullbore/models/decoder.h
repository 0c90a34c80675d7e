#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "fullbore/comm/layout.h"
#include "fullbore/kernels/kernels.h"
#include "fullbore/models/rotary.h"
#include "fullbore/nn/block.h"

namespace fullbore {

struct DecoderConfig {
  struct Layer {
    double attention_scale = 1;
    int64_t window = 0;  // 0 is none.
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
  Biases biases;
  Dropouts dropouts;
  bool tied_embeddings = false;
  int64_t padding_token = -1;

  double init_deviation = 0.02;
  double output_init_deviation = 0.02;  // Of the layers that write to the residual stream.

  int64_t logits_limit = int64_t{32} << 20;  // See nn::Head.
};

// The embedding, an attention and an MLP block for each layer, and the head. Parameters have the names that
// they have in transformers' Llama. A microbatch's input and its targets are token ids [B, S], int64 on the
// host. The model is divided for a rank at that position.
nn::Model make_decoder(const DecoderConfig& config, const Position& position = {});

}  // namespace fullbore
