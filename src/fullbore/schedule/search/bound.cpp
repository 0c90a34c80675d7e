#include <algorithm>
#include <cmath>
#include <functional>

#include "fullbore/schedule/search/steps.h"

namespace fullbore::schedule::search {
namespace {

// What one microbatch on one stage is worth in time, while it holds that much memory.
struct Holding {
  double time;
  double memory;
};

// The most time that a rank's memory can hold, with up to all microbatches of each kind: a knapsack that may
// be filled with fractions, unless all pieces are of one size.
double most_time_held(const Board& board, std::vector<Holding> holdings) {
  const auto worth = [](const Holding& piece) {
    return piece.memory > 0 ? piece.time / piece.memory : INFINITY;
  };
  std::ranges::sort(holdings, std::greater{}, worth);
  const bool one_size =
      std::ranges::count(holdings, holdings[0].memory, &Holding::memory) == std::ssize(holdings);
  double room = board.memory_limit();
  double time = 0;
  for (const Holding& piece : holdings) {
    double count = board.microbatches();
    if (piece.memory > 0) count = std::min(count, std::max(0.0, room) / piece.memory);
    if (one_size) count = std::floor(count);
    room -= count * piece.memory;
    time += count * piece.time;
  }
  return time;
}

// From the end of a turn on the route to the end of that microbatch's last W, which is on the first rank.
double rest_of_route(const Board& board, int lane) {
  const Lane& last = board[board.lanes() - 1];
  return last.earliest + last.time - board[lane].earliest - board[lane].time;
}

double bound_of_rank(const Board& board, int rank) {
  const std::vector<int>& route = board.route_on(rank);
  const size_t chunks = route.size() / 2;
  std::vector<Holding> forwards;
  std::vector<Holding> backwards;
  std::vector<Holding> weights;
  double memory_of_all = 0;
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    const Lane& forward = board[route[chunk]];
    const int input = route[route.size() - 1 - chunk];
    const Lane& weight = board[board.weight_of(input)];
    forwards.push_back({forward.time, forward.memory});
    backwards.push_back({board[input].time + weight.time, forward.memory});
    weights.push_back({weight.time, -weight.memory});
    memory_of_all += forward.memory * board.microbatches();
  }
  backwards.insert(backwards.end(), weights.begin(), weights.end());

  // Until the first gradient is back, the rank can only run the forwards that fit in its memory.
  const double start = board[route.front()].earliest;
  const double idle = std::max(0.0, board[route[chunks]].earliest - start - most_time_held(board, forwards));
  const double busy_until = start + idle + board.work(rank);
  // After its last F or I, it can only run what its memory holds, while that microbatch has the rest of the
  // route.
  const double last_input = busy_until - most_time_held(board, weights);
  const double last_forward =
      busy_until - most_time_held(board, backwards) - (board.fits(memory_of_all) ? idle : 0);
  return std::max({busy_until - board.origin(rank), last_input + rest_of_route(board, route.back()),
                   last_forward + rest_of_route(board, route[chunks - 1])});
}

}  // namespace

double bound(const Board& board) {
  double length = 0;
  for (int rank = 0; rank < board.ranks(); ++rank) length = std::max(length, bound_of_rank(board, rank));
  // All microbatches queue at the slowest lane of the route.
  for (int lane = 0; lane < board.route(); ++lane) {
    const double queued = board[lane].earliest + board.microbatches() * board[lane].time;
    length = std::max(length, queued + rest_of_route(board, lane));
  }
  return length;
}

}  // namespace fullbore::schedule::search
