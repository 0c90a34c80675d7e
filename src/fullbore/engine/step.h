#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "fullbore/base/json.h"
#include "fullbore/comm/lane.h"
#include "fullbore/nn/pass.h"

namespace fullbore {

// What one step trains on.
struct Batch {
  int64_t step = 1;  // From 1. It keys the dropout.
  double lr = 0;
  std::vector<nn::Microbatch> microbatches;  // This replica's.
  int64_t tokens = 0;                        // The targets that count, over all replicas.
};

// What became of the next step's opening, if it ran ahead of this step's norm.
enum class Speculation : uint8_t { None, Accepted, Redone };

// The same on every rank, but for the times.
struct StepResult {
  int64_t step;
  double lr;
  int64_t tokens;
  double loss;       // The mean over the tokens.
  double grad_norm;  // Before clipping.
  int64_t grad_zeros;
  double loss_scale;
  bool skipped;  // For an infinity, a NaN, or no token at all.
  int64_t skipped_steps;
  Speculation speculation;
  bool stop;  // Some rank was asked to, so no further step should follow.
  std::vector<std::string> warnings;
  Json::object_t metrics;  // What the model's blocks measure. See nn::Metric.

  double seconds;
  std::map<std::string_view, double> phase_seconds;
  std::map<std::string_view, Lane::Seconds> lane_seconds;  // Of the lanes that the layout uses.
  // By rank: the waits for other stages, for gradient sums and for the norm, since the previous result.
  std::vector<double> idle_seconds;
  std::vector<int64_t> peak_memory_bytes;
};

// A line of metrics.jsonl. A figure that is not finite is null.
std::string to_json(const StepResult& result);

}  // namespace fullbore
