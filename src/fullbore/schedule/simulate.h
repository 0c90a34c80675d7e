#pragma once

#include <vector>

#include "fullbore/schedule/costs.h"
#include "fullbore/schedule/program.h"

namespace fullbore::schedule {

struct Interval {
  double start = 0;
  double end = 0;
};

struct Timeline {
  struct Rank {
    std::vector<Interval> actions;  // One for each of the rank's actions.
    double work = 0;
    double span = 0;  // From the start of its first pass to the end of its last.
    double peak_memory = 0;
  };

  std::vector<Rank> ranks;
  double makespan = 0;  // From the first start to the last end anywhere: a step whose ranks meet at its end.
  double span = 0;      // The longest span of one rank: a step whose ranks go straight on to the next.

  // The share of the longest span in which a rank idles, and the mean of that over all ranks.
  double bubble_rate(int rank) const;
  double bubble_rate() const;
};

// Times a verified program, in which each rank runs each action as early as it can. A message between two
// ranks arrives one latency after it is computed or, if the program has transfers, after both ends are
// posted.
Timeline simulate(const Program& program, const Costs& costs);

}  // namespace fullbore::schedule
