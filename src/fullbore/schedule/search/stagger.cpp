#include <algorithm>
#include <numeric>

#include "fullbore/schedule/search/steps.h"

namespace fullbore::schedule::search {

// Times never fall along the route or along a lane, and ties go to the earlier microbatch and then to the
// earlier lane. All ranks follow that one sequence, so they cannot deadlock.
Order stagger(const Board& board, const std::vector<double>& gaps) {
  std::vector<double> offset(board.route());
  std::partial_sum(gaps.begin(), gaps.end(), offset.begin() + 1);
  std::vector<int> taken(board.route());
  const auto due = [&](int lane) { return std::pair(offset[lane] + taken[lane], taken[lane]); };

  Order skeleton(board.ranks());
  for (int rank = 0; rank < board.ranks(); ++rank) {
    std::vector<int> open = board.route_on(rank);
    skeleton[rank].reserve(open.size() * board.microbatches());
    while (!open.empty()) {
      const auto next = std::ranges::min_element(open, {}, due);
      skeleton[rank].push_back(*next);
      if (++taken[*next] == board.microbatches()) open.erase(next);
    }
  }
  return skeleton;
}

double least_peak(const Board& board, const std::vector<int>& list) {
  double memory = 0;
  double peak = 0;
  for (const int lane : list) {
    peak = std::max(peak, memory + board[lane].memory);
    memory += board.settled_memory(lane);
  }
  return peak;
}

bool can_fit(const Board& board, const Order& skeleton) {
  return std::ranges::all_of(skeleton, [&](const auto& list) { return board.fits(least_peak(board, list)); });
}

}  // namespace fullbore::schedule::search
