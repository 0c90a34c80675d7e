#include <algorithm>
#include <span>

#include "fullbore/schedule/search/steps.h"

namespace fullbore::schedule::search {
namespace {

// Turns that a rank runs without a pause, on the critical path. Their sum is what counts, so only a change at
// either end of such a run can shorten the path.
struct Run {
  int rank;
  int first;
  int last;
};

class Polisher {
 public:
  Polisher(const Board& board, Order order, Dice& dice)
      : board_(board), dice_(dice), order_(std::move(order)), taken_(board.lanes()) {
    board_.time(order_, timing_);
    find_runs();
  }

  const Order& order() const { return order_; }
  double length() const { return timing_.length; }

  // Makes one change, and keeps it unless it does more harm than the tolerance.
  void try_change(double tolerance) {
    const Run run = runs_.empty() || dice_.below(kOneInIsAnywhere) == 0
                        ? any_run()
                        : runs_[dice_.below(std::ssize(runs_))];
    std::vector<int>& list = order_[run.rank];
    before_ = list;
    move_turn(list, run);
    if (mend(list) && list != before_ && board_.time(order_, trial_) &&
        cost(trial_) <= cost(timing_) + tolerance) {
      std::swap(timing_, trial_);
      find_runs();
    } else {
      list.swap(before_);
    }
  }

 private:
  // A change off the critical path can free the memory that one on it needs.
  static constexpr int kOneInIsAnywhere = 5;
  // With many critical paths, no one change shortens them all. The other ranks' lengths show the progress.
  static constexpr double kWeightOfMean = 0.1;
  static constexpr int kLongestMove = 8;

  static double cost(const Timing& timing) { return timing.length + kWeightOfMean * timing.mean_length; }

  // Walks back from the end along whatever each turn waited for.
  void find_runs() {
    runs_.clear();
    int rank = timing_.longest_rank;
    int index = static_cast<int>(order_[rank].size()) - 1;
    int last = index;
    std::ranges::fill(taken_, board_.microbatches());
    while (true) {
      const int lane = order_[rank][index];
      const int microbatch = microbatch_at(lane, index);
      const int source = board_[lane].source;
      if (index > 0) {
        const int previous = order_[rank][index - 1];
        const double free = timing_.end[board_.cell(previous, microbatch_at(previous, index - 1))];
        if (source < 0 || free >= board_.arrival(lane, microbatch, timing_.end)) {
          --index;
          continue;
        }
      }
      if (index < last) runs_.push_back({rank, index, last});
      if (source < 0) return;
      rank = board_[source].rank;
      last = index = timing_.index[board_.cell(source, microbatch)];
    }
  }

  // The walk meets each lane's microbatches in falling order.
  int microbatch_at(int lane, int index) {
    int& count = taken_[lane];
    while (timing_.index[board_.cell(lane, count - 1)] > index) --count;
    return count - 1;
  }

  Run any_run() {
    const int rank = dice_.below(board_.ranks());
    const int size = static_cast<int>(order_[rank].size());
    const int first = dice_.below(size - 1);
    return {rank, first, std::min(size - 1, first + 1 + dice_.below(kLongestMove))};
  }

  // Moves a turn from inside the run to one of its ends, or from that end inside.
  void move_turn(std::vector<int>& list, const Run& run) {
    const int distance = 1 + dice_.below(1 + dice_.below(std::min(kLongestMove, run.last - run.first)));
    const int first = dice_.below(2) == 0 ? run.first : run.last - distance;
    const auto moved = std::span(list).subspan(first, distance + 1);
    std::ranges::rotate(moved, dice_.below(2) == 0 ? moved.begin() + 1 : moved.end() - 1);
  }

  bool is_due(int weight) const { return taken_[weight] < taken_[board_[weight].source]; }

  // Brings W passes forward where memory runs out, and holds back those that have passed their I. False if
  // that is not enough.
  bool mend(std::vector<int>& list) {
    std::ranges::fill(taken_, 0);
    double memory = 0;
    for (auto turn = list.begin(); turn != list.end(); ++turn) {
      while (board_.is_weight(*turn) && !is_due(*turn)) {
        std::rotate(turn, turn + 1, std::find(turn, list.end(), board_[*turn].source) + 1);
      }
      if (!board_.fits(memory + board_[*turn].memory)) {
        const auto weight =
            std::find_if(turn, list.end(), [&](int lane) { return board_.is_weight(lane) && is_due(lane); });
        if (weight == list.end()) return false;
        std::rotate(turn, weight, weight + 1);
      }
      memory += board_[*turn].memory;
      ++taken_[*turn];
    }
    return true;
  }

  const Board& board_;
  Dice& dice_;
  Order order_;
  Timing timing_;
  std::vector<Run> runs_;
  // Scratch.
  Timing trial_;
  std::vector<int> before_;
  std::vector<int> taken_;
};

}  // namespace

Order polish(const Board& board, Order order, int64_t trials, double good_enough, Dice& dice) {
  double mean_turn = 0;
  for (int lane = 0; lane < board.lanes(); ++lane) mean_turn += board[lane].time / board.lanes();
  // Harm can only be undone if each turn gets many trials.
  constexpr double kManyTrials = 50;
  const double heat = mean_turn * std::min(1.0, static_cast<double>(trials) / board.cells() / kManyTrials);

  Polisher polisher(board, order, dice);
  double shortest = polisher.length();
  for (int64_t trial = 0; trial < trials && shortest > good_enough; ++trial) {
    const double left = 1 - static_cast<double>(trial) / static_cast<double>(trials);
    polisher.try_change(heat * left * dice.fraction() * dice.fraction());
    if (polisher.length() >= shortest) continue;
    shortest = polisher.length();
    order = polisher.order();
  }
  return order;
}

}  // namespace fullbore::schedule::search
