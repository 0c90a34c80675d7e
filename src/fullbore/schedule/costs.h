#pragma once

#include <vector>

#include "fullbore/schedule/program.h"

namespace fullbore::schedule {

// One figure for each pass of a stage over one microbatch.
struct PassFigures {
  double forward = 0;
  double input = 0;
  double weight = 0;

  double total() const { return forward + input + weight; }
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

// Every stage alike, with passes of one unit of time and no latency.
Costs unit_costs(int stages);

// Throws a UserError unless these are possible costs of that many stages.
void check(const Costs& costs, int stages);

double duration(const Action& action, const Costs& costs);
double memory_added(const Action& action, const Costs& costs);

// Sums of memory are rounded, so a sum that should meet the limit exactly may lie a hair above it.
constexpr double with_rounding_room(double memory_limit) { return memory_limit * (1 + 1e-9); }

}  // namespace fullbore::schedule
