#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace fullbore::nn {

// What blocks measure beside the loss. Backward passes add to its int64 *counters*, which are summed over the
// step and over all ranks, and so exactly. Blocks that declare the same name share them.
struct Metric {
  std::string name;
  std::vector<int64_t> shape;
  // From the sums, on the host, and the step's count of targets to an entry of metrics.jsonl.
  nlohmann::json (*summarize)(const at::Tensor& counters, int64_t targets);
};

// Like the loss: the bins of an exact sum, which is divided by the count of targets.
Metric mean_metric(std::string name);

// Histograms, of which it tells the least and the most that a bin holds.
Metric spread_metric(std::string name, int64_t histograms, int64_t bins);

}  // namespace fullbore::nn
