#include "fullbore/schedule/search.h"

#include <algorithm>

#include "fullbore/schedule/patterns.h"
#include "fullbore/schedule/simulate.h"

namespace fullbore::schedule {

Program search(const Problem& problem) {
  Draft draft(problem.rank_of_stage, problem.ranks, problem.microbatches);
  (draft.stages() == draft.ranks() ? patterns::zb_h1 : patterns::zb_v)(draft);
  Program program = std::move(draft).finish();
  const auto fits = [&](const Timeline::Rank& rank) {
    return rank.peak_memory <= with_rounding_room(problem.memory_limit);
  };
  if (std::ranges::all_of(simulate(program, problem.costs).ranks, fits)) return program;

  Draft serial(problem.rank_of_stage, problem.ranks, problem.microbatches);
  for (int microbatch = 0; microbatch < problem.microbatches; ++microbatch) {
    for (int stage = 0; stage < serial.stages(); ++stage) serial.add(Op::Forward, stage);
    for (int stage = serial.stages() - 1; stage >= 0; --stage) {
      serial.add(Op::Input, stage);
      serial.add(Op::Weight, stage);
    }
  }
  return std::move(serial).finish();
}

}  // namespace fullbore::schedule
