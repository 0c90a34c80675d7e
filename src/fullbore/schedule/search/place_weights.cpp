#include <algorithm>
#include <limits>

#include "fullbore/schedule/search/steps.h"

// A W that is longer than a wait poses a choice: run it and delay the next turn, or idle and leave it for
// later. If W passes could be cut into pieces there would be no choice, and the time from any turn to the end
// would be a longest path. That time is computed first, and each choice then goes the way that promises the
// earlier end.
namespace fullbore::schedule::search {
namespace {

constexpr double kNoPath = -std::numeric_limits<double>::infinity();

// A turn of the skeleton. A rank's W passes run in the order of its I passes, so a count says which have run.
struct Outlook {
  int released = 0;  // W passes that may run before the turn.
  int forced = 0;    // W passes that must, to make room for it.
  // The least time from its start to the end, by paths that need none of this rank's W passes...
  double without_weights = kNoPath;
  // ...and by those that do, as if none had run yet.
  double with_weights = kNoPath;

  double remaining(double weight_time_done) const {
    return std::max(without_weights, with_weights - weight_time_done);
  }
};

struct Rank {
  std::vector<Outlook> turns;  // And one more for the end.
  std::vector<int> weights;
  std::vector<double> time_of_first{0};  // By number of W passes.
};

Rank count_weights(const Board& board, const std::vector<int>& list) {
  Rank rank;
  rank.turns.reserve(list.size() + 1);
  double memory = 0;
  int forced = 0;
  for (const int lane : list) {
    const int released = static_cast<int>(rank.weights.size());
    memory += board[lane].memory;
    while (!board.fits(memory) && forced < released) memory += board[rank.weights[forced++]].memory;
    rank.turns.push_back({released, forced});
    if (!board.is_input(lane)) continue;
    rank.weights.push_back(board.weight_of(lane));
    rank.time_of_first.push_back(rank.time_of_first.back() + board[rank.weights.back()].time);
  }
  return rank;
}

std::vector<Rank> look_ahead(const Board& board, const Order& skeleton, const std::vector<Turn>& turns) {
  std::vector<Rank> ranks;
  for (int rank = 0; rank < board.ranks(); ++rank) {
    Rank& own = ranks.emplace_back(count_weights(board, skeleton[rank]));
    own.turns.push_back({.with_weights = own.time_of_first.back() - board.origin(rank)});
  }
  std::vector<double> least_remaining(board.cell(board.route(), 0));
  for (size_t i = turns.size(); i-- > 0;) {
    const auto [rank, index, lane, microbatch] = turns[i];
    Rank& own = ranks[rank];
    Outlook& outlook = own.turns[index];
    const Outlook& next = own.turns[index + 1];
    double onward = kNoPath;
    if (lane + 1 < board.route())
      onward = board[lane + 1].delay + least_remaining[board.cell(lane + 1, microbatch)];
    outlook.without_weights = board[lane].time + std::max(onward, next.without_weights);
    outlook.with_weights =
        board[lane].time + std::max(onward + own.time_of_first[outlook.forced], next.with_weights);
    least_remaining[board.cell(lane, microbatch)] = outlook.remaining(own.time_of_first[outlook.released]);
  }
  return ranks;
}

}  // namespace

Order place_weights(const Board& board, const Order& skeleton, double eagerness) {
  std::vector<Turn> turns;
  turns.reserve(board.cell(board.route(), 0));
  board.traverse(skeleton, [&](const Turn& turn) { turns.push_back(turn); });
  const std::vector<Rank> ranks = look_ahead(board, skeleton, turns);

  const double unavoidable = ranks[0].turns[0].remaining(0);

  Order order(board.ranks());
  std::vector<double> clock(board.ranks());
  std::vector<int> weights_done(board.ranks());
  std::vector<double> end(turns.size());
  for (const auto& [rank, index, lane, microbatch] : turns) {
    const Rank& own = ranks[rank];
    const Outlook& outlook = own.turns[index];
    const double arrival = board.arrival(lane, microbatch, end);
    double& now = clock[rank];
    for (int& done = weights_done[rank]; done < outlook.released; ++done) {
      const double time = board[own.weights[done]].time;
      if (done >= outlook.forced && now + time > arrival) {
        const double end_if_run = now + time + outlook.remaining(own.time_of_first[done + 1]);
        const double end_if_left = arrival + outlook.remaining(own.time_of_first[done]);
        const bool is_free = std::max(end_if_run, end_if_left) <= unavoidable;
        if (now >= arrival || end_if_run - (is_free ? eagerness * time : 0) >= end_if_left) break;
      }
      order[rank].push_back(own.weights[done]);
      now += time;
    }
    order[rank].push_back(lane);
    now = std::max(now, arrival) + board[lane].time;
    end[board.cell(lane, microbatch)] = now;
  }
  for (int rank = 0; rank < board.ranks(); ++rank) {
    const std::vector<int>& weights = ranks[rank].weights;
    order[rank].insert(order[rank].end(), weights.begin() + weights_done[rank], weights.end());
  }
  return order;
}

}  // namespace fullbore::schedule::search
