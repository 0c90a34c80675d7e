#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "fullbore/comm/group.h"
#include "fullbore/pipeline/executor.h"
#include "fullbore/schedule/costs.h"

namespace fullbore {

struct MeasuredCosts {
  std::vector<schedule::StageCost> blocks;  // In seconds and bytes.
  double latency;
};

// Measures what each block's passes take, over the first steps of a run.
class Profile {
 public:
  explicit Profile(int64_t blocks) : blocks_(blocks) {}

  void add(const std::vector<pipeline::Record>& records);
  // Whether that was the last step that it needs.
  bool end_step() { return ++steps_ == kWarmupSteps + kMeasuredSteps; }

  // Collective: the means over all ranks, with the same bits on each.
  MeasuredCosts share(const Group& everyone, double own_latency) const;

 private:
  static constexpr int kWarmupSteps = 1;  // It faults in the memory.
  static constexpr int kMeasuredSteps = 2;

  struct Samples {
    std::vector<double> seconds;
    int64_t saved_bytes = 0;  // In all.
  };

  at::Tensor own_sums() const;

  int64_t blocks_;
  std::map<std::pair<int, schedule::Op>, Samples> samples_;  // By block and kind of action.
  int steps_ = 0;
};

}  // namespace fullbore
