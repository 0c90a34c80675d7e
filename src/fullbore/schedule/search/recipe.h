#pragma once

#include <vector>

#include "fullbore/schedule/dice.h"
#include "fullbore/schedule/search/board.h"
#include "fullbore/schedule/search/steps.h"

namespace fullbore::schedule::search {

// The settings of stagger(), dispatch() and place_weights(), which together decide an order.
struct Recipe {
  std::vector<double> gaps;
  Overrun overrun;
  double eagerness = 0;
};

Recipe draw_recipe(const Board& board, Dice& dice);
Recipe vary_recipe(Recipe recipe, Dice& dice);

// Narrows the gaps as little as will make their skeleton fit, and returns that skeleton.
Order stagger_to_fit(const Board& board, std::vector<double>& gaps);

// For one stage a rank: gaps with which each rank keeps as many microbatches in flight as it has time to
// start before its first gradient is back, and `extra` more, as far as its memory allows.
std::vector<double> gaps_of_full_warm_up(const Board& board, int extra);

}  // namespace fullbore::schedule::search
