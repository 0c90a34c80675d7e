#pragma once

#include <vector>

namespace fullbore::schedule {

// One figure for each pass of a stage over one microbatch.
struct PassFigures {
  double forward = 0;
  double input = 0;
  double weight = 0;
};

struct StageCost {
  PassFigures time{.forward = 1, .input = 1, .weight = 1};
  // What each pass adds to its rank's memory. The three sum to zero.
  PassFigures memory{.forward = 2, .input = -1, .weight = -1};
};

// In any units, as long as all stages use the same.
struct Costs {
  std::vector<StageCost> stages;
  double latency = 0;  // Of an edge between two ranks. It occupies neither.
};

}  // namespace fullbore::schedule
