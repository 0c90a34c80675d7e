#pragma once

#include <cstdint>
#include <vector>

#include "fullbore/engine/engine.h"
#include "fullbore/models/decoder.h"

namespace fullbore::planner {

// One way to run a job.
struct Setup {
  EngineOptions options;
  int64_t micro_batch_size = 1;
  int64_t seq_len = 1;
  int threads = 1;  // Of a rank on cores.

  // It has a shape, and no tokens.
  nn::Microbatch typical() const;
  double value_bytes() const { return static_cast<double>(at::elementSize(options.dtype)); }
  // Of the master and the moments of one weight.
  double state_bytes() const;
};

// What some blocks ask of one rank for one microbatch. Loads add up.
struct Load {
  double blocks = 0;
  schedule::PassFigures flop;  // See nn::BlockCost.
  double matrices = 0;
  double tensor_sums = 0;  // Of the residual stream over the tensor ranks, in F and again in I.
  double mixtures = 0;     // Of experts.

  // Elements of parameters.
  double weights = 0;
  double expert_weights = 0;
  double tables = 0;  // In which rows are only looked up.

  // Bytes of activations.
  double input = 0;
  double saved = 0;     // From F to I.
  double deferred = 0;  // From I to W.
  double passing = 0;   // Within I.

  Load& operator+=(const Load& other);
  Load over(int ranks) const;
};

// A model under one setup. Of that, only tp, sp, ep, the dtype and the microbatch count.
struct Workload {
  std::vector<Load> blocks;
  Load total;
  double tokens = 0;      // Of a microbatch.
  double hidden = 0;      // Values a token in the residual stream.
  double stream = 0;      // Bytes of all of it.
  double dispatched = 0;  // Bytes that go to the experts of a layer.
  double tied = 0;        // Elements of the first block's tables that are also the last block's weights.
};

// Reads sizes and costs off the model's own blocks. It was made for the first tensor rank, with all experts.
Workload workload_of(const nn::Model& model, const DecoderConfig& config, const Setup& setup);

// How many elements of a load's parameters one replica has, and for what. See Owners.
struct Holding {
  double whole = 0;
  double shard = 0;
  double state = 0;
  double gradient = 0;
  double working = 0;
  double gathered = 0;  // For each use.
};

Holding holding_of(const Load& load, const EngineOptions& options);

}  // namespace fullbore::planner
