#include "fullbore/schedule/simulate.h"

#include <algorithm>

#include "fullbore/base/error.h"
#include "fullbore/schedule/dataflow.h"

namespace fullbore::schedule {
namespace {

void summarize(const std::vector<Action>& actions, const Costs& costs, Timeline::Rank& rank) {
  double memory = 0;
  for (const Action& action : actions) {
    rank.work += duration(action, costs);
    memory += memory_added(action, costs);
    rank.peak_memory = std::max(rank.peak_memory, memory);
  }
  const auto first = std::ranges::find_if(actions, is_compute, &Action::op);
  if (first != actions.end())
    rank.span = rank.actions.back().end - rank.actions[first - actions.begin()].start;
}

}  // namespace

double Timeline::bubble_rate(int rank) const {
  return span > 0 ? std::max(0.0, 1 - ranks[rank].work / span) : 0;
}

double Timeline::bubble_rate() const {
  double sum = 0;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) sum += bubble_rate(rank);
  return sum / static_cast<double>(ranks.size());
}

Timeline simulate(const Program& program, const Costs& costs) {
  check(costs, program.stages());
  const Dataflow flow(program);
  Timeline timeline{.ranks = std::vector<Timeline::Rank>(program.ranks())};
  std::vector<double> departure(flow.messages());

  flow.run([&](int rank, const Action& action) {
    std::vector<Interval>& intervals = timeline.ranks[rank].actions;
    double start = intervals.empty() ? 0 : intervals.back().end;
    for (const Dataflow::Port& port : flow.inputs(action)) {
      start = std::max(start, departure[port.message(action)] + (port.remote ? costs.latency : 0));
    }
    const double end = start + duration(action, costs);
    const auto hold_until_end = [&](int message) { departure[message] = std::max(departure[message], end); };
    for (const Dataflow::Port& port : flow.outputs(action)) hold_until_end(port.message(action));
    if (is_transfer(action.op)) hold_until_end(flow.message_of(action));
    intervals.push_back({start, end});
    timeline.makespan = std::max(timeline.makespan, end);
    return true;
  });

  for (int rank = 0; rank < program.ranks(); ++rank) {
    Timeline::Rank& line = timeline.ranks[rank];
    FULLBORE_ASSERT(line.actions.size() == program.actions[rank].size(),
                    "simulated a program that deadlocks");
    summarize(program.actions[rank], costs, line);
    timeline.span = std::max(timeline.span, line.span);
  }
  return timeline;
}

}  // namespace fullbore::schedule
