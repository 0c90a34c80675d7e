#include <algorithm>
#include <deque>
#include <functional>
#include <limits>
#include <queue>

#include "fullbore/schedule/search/steps.h"

namespace fullbore::schedule::search {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr int kTaken = -1;  // In a rank's plan, for a turn that has run.
constexpr int kNothing = -1;
// How far down its plan a rank looks for a turn, which keeps the cost of a decision independent of the step's
// size.
constexpr int kReach = 512;

class Dispatcher {
 public:
  Dispatcher(const Board& board, const Order& skeleton, Overrun overrun)
      : board_(board),
        overrun_(overrun),
        taken_(board.lanes()),
        end_(board.cells()),
        index_(board.cells()),
        order_(board.ranks()) {
    std::vector<int> seen(board.route());
    for (const std::vector<int>& plan : skeleton) {
      for (int index = 0; const int lane : plan) index_[board.cell(lane, seen[lane]++)] = index++;
      ranks_.push_back({.plan = plan});
    }
  }

  Order run() && {
    wake(0, 0);
    while (!alarms_.empty()) {
      const auto [now, rank] = alarms_.top();
      alarms_.pop();
      if (now != ranks_[rank].alarm) continue;
      ranks_[rank].alarm = kNever;
      if (const int lane = choose(rank, now); lane != kNothing) {
        start(lane, now);
      } else {
        wake(rank, next_arrival(rank, now));
      }
    }
    return std::move(order_);
  }

 private:
  struct Rank {
    std::vector<int> plan;
    int head = 0;  // The first turn of the plan that has not run.
    std::deque<int> weights;
    double memory = 0;
    double settled_memory = 0;
    double busy_until = 0;
    double alarm = kNever;  // When it next decides.
  };
  using Alarm = std::pair<double, int>;

  void wake(int rank, double when) {
    Rank& state = ranks_[rank];
    when = std::max(when, state.busy_until);
    if (when >= state.alarm) return;
    state.alarm = when;
    alarms_.emplace(when, rank);
  }

  // Of the lane's next input. Never, while its source has not started.
  double arrival(int lane) const {
    const int source = board_[lane].source;
    const int available = source < 0 ? board_.microbatches() : taken_[source];
    return taken_[lane] < available ? board_.arrival(lane, taken_[lane], end_) : kNever;
  }

  // Looks one lane further up the route.
  double expected_arrival(int lane, double now) const {
    if (const double known = arrival(lane); known != kNever) return known;
    const int source = board_[lane].source;
    const double start = std::max({now, arrival(source), ranks_[board_[source].rank].busy_until});
    return start + board_[source].time + board_[lane].delay;
  }

  double next_arrival(int rank, double now) const {
    double next = kNever;
    for (const int lane : board_.route_on(rank)) {
      if (const double when = arrival(lane); when > now) next = std::min(next, when);
    }
    return next;
  }

  int planned_index(int lane) const { return index_[board_.cell(lane, taken_[lane])]; }

  // A turn may go early only if all those that it passes still fit, or the rank could run out of memory for
  // good.
  bool may_go_early(const Rank& state, int lane) const {
    const int planned = planned_index(lane);
    if (!board_.fits(state.memory + board_[lane].memory) || planned - state.head > kReach) return false;
    double memory = state.settled_memory + board_.settled_memory(lane);
    for (int index = state.head; index < planned; ++index) {
      const int passed = state.plan[index];
      if (passed == kTaken) continue;
      if (!board_.fits(memory + board_[passed].memory)) return false;
      memory += board_.settled_memory(passed);
    }
    return true;
  }

  int choose(int rank, double now) const {
    const Rank& state = ranks_[rank];
    const int weight = state.weights.empty() ? kNothing : state.weights.front();
    if (state.head == std::ssize(state.plan)) return weight;
    const int head = state.plan[state.head];
    if (weight != kNothing && !board_.fits(state.memory + board_[head].memory)) return weight;
    if (arrival(head) <= now) return head;

    const double wait = expected_arrival(head, now) - now;
    const auto fills = [&](int lane, double overrun) { return board_[lane].time * (1 - overrun) <= wait; };
    int filler = kNothing;
    for (const int lane : board_.route_on(rank)) {
      if (arrival(lane) > now || !fills(lane, overrun_.route)) continue;
      if (filler != kNothing && planned_index(filler) < planned_index(lane)) continue;
      if (may_go_early(state, lane)) filler = lane;
    }
    return filler == kNothing && weight != kNothing && fills(weight, overrun_.weight) ? weight : filler;
  }

  void start(int lane, double now) {
    const int rank = board_[lane].rank;
    Rank& state = ranks_[rank];
    order_[rank].push_back(lane);
    state.memory += board_[lane].memory;
    state.busy_until = now + board_[lane].time;
    wake(rank, state.busy_until);
    if (board_.is_weight(lane)) {
      state.weights.pop_front();
      return;
    }
    state.settled_memory += board_.settled_memory(lane);
    state.plan[planned_index(lane)] = kTaken;
    while (state.head < std::ssize(state.plan) && state.plan[state.head] == kTaken) ++state.head;
    end_[board_.cell(lane, taken_[lane]++)] = state.busy_until;
    if (board_.is_input(lane)) state.weights.push_back(board_.weight_of(lane));
    if (const int next = lane + 1; next < board_.route())
      wake(board_[next].rank, state.busy_until + board_[next].delay);
  }

  const Board& board_;
  Overrun overrun_;
  std::vector<Rank> ranks_;
  std::vector<int> taken_;   // By lane of the route.
  std::vector<double> end_;  // By cell.
  std::vector<int> index_;   // By cell: the place in its rank's plan.
  std::priority_queue<Alarm, std::vector<Alarm>, std::greater<>> alarms_;
  Order order_;
};

}  // namespace

Order dispatch(const Board& board, const Order& skeleton, Overrun overrun) {
  return Dispatcher(board, skeleton, overrun).run();
}

}  // namespace fullbore::schedule::search
