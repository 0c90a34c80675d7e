#include "fullbore/schedule/search/recipe.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace fullbore::schedule::search {
namespace {

// As a divisor, in place of a cost of zero.
constexpr double kTiny = std::numeric_limits<double>::min();

// From 0 to 1, and often just one of those.
double draw_share(Dice& dice) { return std::clamp(dice.between(-0.5, 1.2), 0.0, 1.0); }

std::vector<double> scaled(std::vector<double> gaps, double factor) {
  for (double& gap : gaps) gap *= factor;
  return gaps;
}

}  // namespace

// Each gap is the least time from one lane to the next, stretched by one factor on the way away from the
// first rank and by another on the way back. The published V schedules are all of this form.
Recipe draw_recipe(const Board& board, Dice& dice) {
  double period = kTiny;
  for (int rank = 0; rank < board.ranks(); ++rank)
    period = std::max(period, board.work(rank) / board.microbatches());
  const auto draw_stretch = [&] { return dice.between(1, 4); };
  const double away = draw_stretch();
  const double back = draw_stretch();
  Recipe recipe{.overrun = {draw_share(dice), draw_share(dice)}, .eagerness = dice.between(-1, 1)};
  for (int lane = 1; lane < board.route(); ++lane) {
    const int direction = board[lane].rank - board[lane - 1].rank;
    const double stretch = direction == 0 ? draw_stretch() : (direction > 0 ? away : back);
    const double periods = (board[lane - 1].time + board[lane].delay) / period;
    recipe.gaps.push_back(stretch * std::min<double>(periods, board.microbatches()));
  }
  return recipe;
}

Recipe vary_recipe(Recipe recipe, Dice& dice) {
  const int64_t gaps = std::ssize(recipe.gaps);
  const int choice = dice.below(6);
  if (choice == 0) {
    recipe.overrun.route = draw_share(dice);
  } else if (choice == 1) {
    recipe.overrun.weight = draw_share(dice);
    recipe.eagerness = dice.between(-1, 1);
  } else if (choice < 4) {
    const int first = dice.below(gaps);
    const int last = first + dice.below(gaps - first);
    const double factor = dice.between(0.7, 1.4);
    for (int gap = first; gap <= last; ++gap) recipe.gaps[gap] *= factor;
  } else {
    for (int changes = 1 + dice.below(2); changes > 0; --changes) {
      double& gap = recipe.gaps[dice.below(gaps)];
      gap = std::max(0.0, gap + dice.between(-0.6, 0.6));
    }
  }
  return recipe;
}

// Without gaps one microbatch runs at a time, and that fits if anything does.
Order stagger_to_fit(const Board& board, std::vector<double>& gaps) {
  constexpr int kBisections = 7;
  if (Order skeleton = stagger(board, gaps); can_fit(board, skeleton)) return skeleton;
  double fitting = 0;
  for (int bisection = 1; bisection <= kBisections; ++bisection) {
    const double factor = fitting + std::ldexp(1, -bisection);
    if (can_fit(board, stagger(board, scaled(gaps, factor)))) fitting = factor;
  }
  gaps = scaled(gaps, fitting);
  return stagger(board, gaps);
}

std::vector<double> gaps_of_full_warm_up(const Board& board, int extra) {
  std::vector<double> in_flight(board.stages() + 1, 0.5);
  double most = board.microbatches();
  double slowest = kTiny;
  for (int stage = 0; stage < board.stages(); ++stage) {
    const Lane& forward = board[stage];
    const Lane& input = board[board.route() - 1 - stage];
    slowest = std::max(slowest, forward.time);
    const double by_time = 1 + extra + (input.earliest - forward.earliest - forward.time) / slowest;
    const double by_memory =
        (board.memory_limit() - std::max(0.0, input.memory)) / std::max(forward.memory, kTiny);
    most = std::max(1.0, std::floor(std::min({most, by_time, by_memory})));
    in_flight[stage] = most;
  }
  std::vector<double> gaps(board.route() - 1);
  for (int stage = 0; stage < board.stages(); ++stage) gaps[stage] = in_flight[stage] - in_flight[stage + 1];
  return gaps;
}

}  // namespace fullbore::schedule::search
