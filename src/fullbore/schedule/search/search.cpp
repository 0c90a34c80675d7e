#include "fullbore/schedule/search/search.h"

#include <algorithm>
#include <iomanip>
#include <limits>

#include "fullbore/base/error.h"
#include "fullbore/schedule/patterns.h"
#include "fullbore/schedule/search/recipe.h"
#include "fullbore/schedule/search/steps.h"

// Three rounds: the known patterns, fitted to the costs; recipes, drawn at random and then varied; and small
// changes to the best order so far. It ends early if an order meets the lower bound, as most do when the
// stages are alike.
namespace fullbore::schedule::search {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// To the bound, which the room for rounding in the memory limit lowers by a hair.
constexpr double kNearEnough = 1 + 1e-8;

// How many orders a round may time: as many as make up `turns`, but for a small step only so many for each
// turn.
struct Effort {
  int64_t turns;
  int64_t trials_per_turn;

  int64_t trials(const Board& board) const {
    return std::min(turns / board.cells(), trials_per_turn * board.cells());
  }
};
constexpr Effort kPatternEffort{.turns = 3'000'000, .trials_per_turn = 100};
constexpr Effort kRecipeEffort{.turns = 2'500'000, .trials_per_turn = 2};
constexpr Effort kPolishEffort{.turns = 30'000'000, .trials_per_turn = 100};

void require_room_for_one_microbatch(const Board& board, double memory_limit) {
  for (int rank = 0; rank < board.ranks(); ++rank) {
    const double peak = least_peak(board, board.route_on(rank));
    FULLBORE_REQUIRE(board.fits(peak), std::setprecision(12), "no schedule fits the memory limit of ",
                     memory_limit, ": a single microbatch takes ", peak, " on rank ", rank);
  }
}

bool fits(const Board& board, const Order& order) {
  for (const std::vector<int>& list : order) {
    double memory = 0;
    for (const int lane : list) {
      memory += board[lane].memory;
      if (!board.fits(memory)) return false;
    }
  }
  return true;
}

class Search {
 public:
  explicit Search(const Board& board) : board_(board), good_enough_(bound(board) * kNearEnough) {}

  const Order& best() const { return best_; }

  void try_pattern(void (*pattern)(Draft&)) {
    if (is_done()) return;
    Draft draft = board_.empty_draft();
    pattern(draft);
    const Order order = board_.order_of(std::move(draft).finish());
    if (fits(board_, order)) offer(order);
    try_skeleton(board_.skeleton_of(order));
  }

  void try_skeleton(const Order& skeleton) {
    if (!can_fit(board_, skeleton)) return;
    try_weights(skeleton);
    for (const Overrun overrun : {Overrun{0, 0}, Overrun{0, 1}, Overrun{1, 1}}) {
      if (is_done_with_patterns()) return;
      const Order played = dispatch(board_, skeleton, overrun);
      offer(played);
      try_weights(board_.skeleton_of(played));
    }
  }

  void try_recipes() {
    const int64_t trials = std::max<int64_t>(1, kRecipeEffort.trials(board_));
    Recipe best;
    double shortest = kInfinity;
    for (int64_t trial = 0; trial < trials && !is_done(); ++trial) {
      Recipe recipe = trial <= trials / 3 ? draw_recipe(board_, dice_) : vary_recipe(best, dice_);
      const Order played = dispatch(board_, stagger_to_fit(board_, recipe.gaps), recipe.overrun);
      const Order refilled = place_weights(board_, board_.skeleton_of(played), recipe.eagerness);
      const double length = std::min({offer(played), offer(refilled)});
      if (length > shortest) continue;
      shortest = length;
      best = std::move(recipe);
    }
  }

  void try_changes() {
    if (!is_done()) offer(polish(board_, best_, kPolishEffort.trials(board_), good_enough_, dice_));
  }

 private:
  bool is_done() const { return !best_.empty() && shortest_ <= good_enough_; }
  bool is_done_with_patterns() const { return is_done() || offers_ > kPatternEffort.trials(board_); }

  void try_weights(const Order& skeleton) {
    for (const double eagerness : {0.0, 0.5, -0.5, 1.0, -1.0}) {
      if (!is_done_with_patterns()) offer(place_weights(board_, skeleton, eagerness));
    }
  }

  // Returns the order's length. The first of equals is kept.
  double offer(const Order& order) {
    ++offers_;
    const bool completes = board_.time(order, timing_);
    FULLBORE_ASSERT(completes, "the search made an order that deadlocks");
    if (best_.empty() || timing_.length < shortest_) {
      shortest_ = timing_.length;
      best_ = order;
    }
    return timing_.length;
  }

  const Board& board_;
  double good_enough_;
  Dice dice_;
  Timing timing_;
  int64_t offers_ = 0;
  Order best_;
  double shortest_ = kInfinity;
};

}  // namespace

Program shortest_program(const Problem& problem) {
  const Board board(problem);
  require_room_for_one_microbatch(board, problem.memory_limit);
  Search search(board);
  if (board.stages() == board.ranks()) {
    for (const int extra : {0, 1}) search.try_skeleton(stagger(board, gaps_of_full_warm_up(board, extra)));
    search.try_pattern(patterns::zb_h1);
    search.try_pattern(patterns::zb_h2);
  } else {
    search.try_pattern(patterns::zb_v);
  }
  search.try_recipes();
  search.try_changes();
  Draft draft = board.empty_draft();
  board.write(search.best(), draft);
  return std::move(draft).finish();
}

}  // namespace fullbore::schedule::search
