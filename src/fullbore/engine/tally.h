#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "fullbore/base/json.h"
#include "fullbore/comm/mesh.h"
#include "fullbore/memory/stream.h"
#include "fullbore/nn/metric.h"
#include "fullbore/params/runtime.h"

namespace fullbore {

struct StepTotals {
  double loss_sum;
  double gradient_squares;  // With the loss scale in them.
  int64_t gradient_zeros;
  bool stop;                               // Whether any rank wants to.
  std::vector<int64_t> peak_memory_bytes;  // By rank.
  std::vector<double> idle_seconds;        // By rank.
  Json::object_t metrics;
};

// All that the ranks must learn from each other at the end of a step. It is integers in one tensor, so one
// all-reduce sums it, exactly, and every rank gets the same bits.
class Tally {
 public:
  // Collective.
  Tally(const Runtime& runtime, Mesh& mesh, std::vector<nn::Metric> metrics);

  at::Tensor loss_bins() const;
  kernels::GradientTally gradient() const;
  std::map<std::string, at::Tensor> metric_counters() const { return metrics_in(counters_); }

  // Starts the sum, and returns at once.
  void start(double idle_seconds, bool wants_to_stop);
  // Waits for the sum, and clears the counters for the next step.
  StepTotals finish(int64_t targets);

 private:
  std::map<std::string, at::Tensor> metrics_in(const at::Tensor& counters) const;

  Group everyone_;
  std::vector<nn::Metric> metrics_;
  at::Tensor counters_;
  Stream stream_;
  Event summed_;
};

}  // namespace fullbore
