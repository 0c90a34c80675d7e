#pragma once

#include <vector>

#include "fullbore/schedule/costs.h"
#include "fullbore/schedule/draft.h"
#include "fullbore/schedule/generate.h"
#include "fullbore/schedule/program.h"

// The words of the search.
//
// A *lane* is one pass of one stage, and takes the microbatches in order. The F and I lanes are numbered
// along the *route* of a microbatch, F forward over the stages and then I back; the W lanes follow. An
// *order* lists, for each rank, the lane of each of its turns. A *skeleton* is an order without its W passes.
// The *length* of an order is its makespan or its span, whichever the objective is.
namespace fullbore::schedule::search {

using Order = std::vector<std::vector<int>>;

struct Problem {
  std::vector<int> rank_of_stage;  // One stage a rank, or a V.
  int ranks;
  int microbatches;
  Costs costs;
  double memory_limit;
  Objective objective;
};

struct Lane {
  int rank;
  int source;    // The lane whose result it needs, or -1.
  double delay;  // From the end of the source to the arrival of that result.
  double time;
  double memory;
  double earliest;  // The start of its first microbatch, if nothing is in the way.
};

// One pass over one microbatch, and where an order has it.
struct Turn {
  int rank;
  int index;
  int lane;
  int microbatch;
};

struct Timing {
  std::vector<double> end;  // By cell.
  std::vector<int> index;   // By cell: the place in its rank's list.
  double length = 0;
  double mean_length = 0;  // Over the ranks.
  int longest_rank = 0;
};

// A problem in terms of lanes. A *cell* numbers a lane and a microbatch.
class Board {
 public:
  explicit Board(const Problem& problem);

  int ranks() const { return problem_.ranks; }
  int stages() const { return static_cast<int>(problem_.rank_of_stage.size()); }
  int microbatches() const { return problem_.microbatches; }
  int route() const { return 2 * stages(); }
  int lanes() const { return 3 * stages(); }
  int cells() const { return lanes() * microbatches(); }
  int cell(int lane, int microbatch) const { return lane * microbatches() + microbatch; }

  const Lane& operator[](int lane) const { return lanes_[lane]; }
  bool is_forward(int lane) const { return lane < stages(); }
  bool is_weight(int lane) const { return lane >= route(); }
  bool is_input(int lane) const { return !is_forward(lane) && !is_weight(lane); }
  int weight_of(int input_lane) const { return input_lane + stages(); }
  const std::vector<int>& route_on(int rank) const { return route_on_[rank]; }

  double work(int rank) const;
  // When a rank's length starts to count.
  double origin(int rank) const;

  bool fits(double memory) const { return memory <= memory_limit_; }
  double memory_limit() const { return memory_limit_; }
  // What a lane of the route adds for good if each W follows its I at once, which takes the least memory.
  double settled_memory(int lane) const {
    return lanes_[lane].memory + (is_input(lane) ? lanes_[weight_of(lane)].memory : 0);
  }

  // When the input of a turn is there, given the ends by cell.
  double arrival(int lane, int microbatch, const std::vector<double>& end) const {
    const Lane& own = lanes_[lane];
    return own.source < 0 ? 0 : end[cell(own.source, microbatch)] + own.delay;
  }

  // Visits every turn after all that it waits for. False if the order deadlocks.
  template <class Visit>
  bool traverse(const Order& order, Visit visit) const;

  // False if the order deadlocks. The timing's storage is reused.
  bool time(const Order& order, Timing& timing) const;

  Order skeleton_of(Order order) const;
  Order order_of(const Program& program) const;
  Draft empty_draft() const { return {problem_.rank_of_stage, ranks(), microbatches()}; }
  void write(const Order& order, Draft& draft) const;

 private:
  Problem problem_;
  double memory_limit_;
  std::vector<Lane> lanes_;
  std::vector<std::vector<int>> route_on_;
};

template <class Visit>
bool Board::traverse(const Order& order, Visit visit) const {
  std::vector<int> taken(lanes());
  std::vector<int> next(ranks());
  int unfinished = ranks();
  // Work flows both ways along the ranks, and so do the sweeps.
  for (bool progress = true, upward = true; progress && unfinished > 0; upward = !upward) {
    progress = false;
    for (int step = 0; step < ranks(); ++step) {
      const int rank = upward ? step : ranks() - 1 - step;
      const std::vector<int>& list = order[rank];
      const int size = static_cast<int>(list.size());
      int index = next[rank];
      for (; index < size; ++index) {
        const int lane = list[index];
        const int source = lanes_[lane].source;
        if (source >= 0 && taken[source] == taken[lane]) break;
        visit(Turn{rank, index, lane, taken[lane]++});
      }
      if (index == next[rank]) continue;
      next[rank] = index;
      progress = true;
      if (index == size) --unfinished;
    }
  }
  return unfinished == 0;
}

}  // namespace fullbore::schedule::search
