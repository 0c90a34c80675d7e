#include "fullbore/schedule/search/board.h"

#include <algorithm>
#include <numeric>

namespace fullbore::schedule::search {
namespace {

Action action_of(int lane, int stages) {
  if (lane < stages) return {Op::Forward, lane};
  return {lane < 2 * stages ? Op::Input : Op::Weight, stages - 1 - lane % stages};
}

}  // namespace

// Half the verifier's room for rounding, so that the sums here and there may differ.
Board::Board(const Problem& problem)
    : problem_(problem),
      memory_limit_((problem.memory_limit + with_rounding_room(problem.memory_limit)) / 2),
      route_on_(problem.ranks) {
  for (int lane = 0; lane < lanes(); ++lane) {
    const Action action = action_of(lane, stages());
    Lane own{.rank = problem.rank_of_stage[action.stage],
             .source = is_weight(lane) ? lane - stages() : lane - 1,
             .time = duration(action, problem.costs),
             .memory = memory_added(action, problem.costs)};
    if (own.source >= 0) {
      const Lane& source = lanes_[own.source];
      own.delay = source.rank == own.rank ? 0 : problem.costs.latency;
      own.earliest = source.earliest + source.time + own.delay;
    }
    lanes_.push_back(own);
    if (!is_weight(lane)) route_on_[own.rank].push_back(lane);
  }
}

double Board::work(int rank) const {
  double time = 0;
  for (const int lane : route_on(rank))
    time += lanes_[lane].time + (is_input(lane) ? lanes_[weight_of(lane)].time : 0);
  return time * microbatches();
}

// Every order starts each rank with the first microbatch, at the same time. So the span is a makespan in
// which each rank has a head start.
double Board::origin(int rank) const {
  return problem_.objective == Objective::Span ? lanes_[route_on(rank).front()].earliest : 0;
}

bool Board::time(const Order& order, Timing& timing) const {
  timing.end.resize(cells());
  timing.index.resize(cells());
  std::vector<double> clock(ranks());
  const bool completes = traverse(order, [&](const Turn& turn) {
    double& now = clock[turn.rank];
    now = std::max(now, arrival(turn.lane, turn.microbatch, timing.end)) + lanes_[turn.lane].time;
    timing.end[cell(turn.lane, turn.microbatch)] = now;
    timing.index[cell(turn.lane, turn.microbatch)] = turn.index;
  });
  for (int rank = 0; rank < ranks(); ++rank) clock[rank] -= origin(rank);
  timing.longest_rank = static_cast<int>(std::ranges::max_element(clock) - clock.begin());
  timing.length = clock[timing.longest_rank];
  timing.mean_length = std::accumulate(clock.begin(), clock.end(), 0.0) / ranks();
  return completes;
}

Order Board::skeleton_of(Order order) const {
  for (std::vector<int>& list : order) std::erase_if(list, [&](int lane) { return is_weight(lane); });
  return order;
}

Order Board::order_of(const Program& program) const {
  Order order(ranks());
  for (int rank = 0; rank < ranks(); ++rank) {
    for (const Action& action : program.actions[rank]) {
      const int input = route() - 1 - action.stage;
      if (action.op == Op::Forward) order[rank].push_back(action.stage);
      if (computes_input_gradient(action.op)) order[rank].push_back(input);
      if (computes_weight_gradient(action.op)) order[rank].push_back(weight_of(input));
    }
  }
  return order;
}

void Board::write(const Order& order, Draft& draft) const {
  for (const std::vector<int>& list : order) {
    for (const int lane : list) {
      const Action action = action_of(lane, stages());
      draft.add(action.op, action.stage);
    }
  }
}

}  // namespace fullbore::schedule::search
