#pragma once

#include <vector>

#include "fullbore/schedule/costs.h"
#include "fullbore/schedule/generate.h"
#include "fullbore/schedule/program.h"

namespace fullbore::schedule {

struct Problem {
  std::vector<int> rank_of_stage;  // One stage a rank, or a V.
  int ranks;
  int microbatches;
  Costs costs;
  double memory_limit;
  Objective objective;
};

// The shortest program of F, I and W passes that it can find within the memory limit.
Program search(const Problem& problem);

}  // namespace fullbore::schedule
