#pragma once

#include <vector>

#include "fullbore/schedule/costs.h"

namespace fullbore::schedule {

// Cuts a model into stages by the time of its blocks, and returns each block's stage. The busiest rank sets
// the pace of a pipeline, so its total comes first and even stages second. A stage may stay empty; a rank may
// not.
std::vector<int> cut_stages(const std::vector<StageCost>& blocks, const std::vector<int>& rank_of_stage);

// Sums the costs of each stage's blocks.
Costs stage_costs(const std::vector<StageCost>& blocks, const std::vector<int>& stage_of_block, int stages,
                  double latency);

}  // namespace fullbore::schedule
