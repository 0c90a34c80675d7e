#pragma once

#include <cstdint>
#include <vector>

#include "fullbore/schedule/dice.h"
#include "fullbore/schedule/search/board.h"

// The steps that the search combines, in the order in which it takes them. Each is defined in a file of its
// own.
namespace fullbore::schedule::search {

// No order is shorter than this.
double bound(const Board& board);

// The skeleton in which every microbatch keeps the same timetable, one period after the one before. `gaps`
// holds, in periods, the time from each lane of the route to the next. Wider gaps put more microbatches in
// flight.
Order stagger(const Board& board, const std::vector<double>& gaps);

// The peak of a rank's list in a skeleton if each W follows its I at once, and whether all those are within
// the limit.
double least_peak(const Board& board, const std::vector<int>& list);
bool can_fit(const Board& board, const Order& skeleton);

// By what share of its own time a pass that fills a wait may outlast that wait.
struct Overrun {
  double route = 0;
  double weight = 0;
};

// Plays a skeleton that can fit through time. A rank whose next turn is not ready takes a later one that is,
// or a W. This is what packs the warm-up and the cool-down.
Order dispatch(const Board& board, const Order& skeleton, Overrun overrun);

// Puts the W passes into a skeleton that can fit. Where neither running a W nor waiting would lengthen the
// step, `eagerness` decides: from -1, always wait, to 1, always run.
Order place_weights(const Board& board, const Order& skeleton, double eagerness);

// Tries that many small changes along the critical path, or stops at `good_enough`. Returns the shortest
// order seen.
Order polish(const Board& board, Order order, int64_t trials, double good_enough, Dice& dice);

}  // namespace fullbore::schedule::search
