#pragma once

#include <bit>

#include "fullbore/base/exact_sum.h"
#include "fullbore/kernels/adamw_step.h"
#include "fullbore/kernels/cuda/team.h"

// The exact sums. Only integers pass between teams, so their order does not matter.
namespace fullbore::kernels::cuda {

// A lane's part of one bin of exact_sum.h. It goes to the bins that all teams share only when a term for
// another bin comes.
struct OpenBin {
  int bin = 0;
  int64_t amount = 0;

  static FULLBORE_BODY OpenBin of(float term) {
    const auto bits = std::bit_cast<int32_t>(term);
    const int exponent = (bits >> 23) & 0xff;
    const int significand = (bits & 0x7fffff) | (exponent == 0 ? 0 : 0x800000);
    if (exponent == exact_sum::kNonFiniteBin) return {exponent, 1};
    return {exponent, bits < 0 ? -significand : significand};
  }

  template <class Team>
  FULLBORE_BODY void add(const Team& team, OpenBin term, int64_t* bins) {
    if (term.bin != bin) close(team, bins);
    bin = term.bin;
    amount += term.amount;
  }

  template <class Team>
  FULLBORE_BODY void close(const Team& team, int64_t* bins) {
    if (amount != 0) team.add(bins + bin, amount);
    amount = 0;
  }
};

// Warps, each of which takes several turns, so that few meet at the counters.
constexpr Grid grid_of_sums(int64_t turns) { return {std::min<int64_t>(ceil_div(turns, 8), 8192), kWarp}; }

struct AddExactly {
  int64_t count;
  const float* terms;
  int64_t* bins;

  Grid grid() const { return grid_of_sums(ceil_div(count, kWarp)); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    team.each([&](int lane) {
      OpenBin open;
      for (int64_t i = team.index() * kWarp + lane; i < count; i += team.count() * kWarp)
        open.add(team, OpenBin::of(terms[i]), bins);
      open.close(team, bins);
    });
  }
};

struct Measure {
  int64_t tiles;
  const float* gradient;
  int64_t* squares;
  int64_t* zeros;

  Grid grid() const { return grid_of_sums(tiles); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    auto open = team.keep([](int) { return OpenBin{}; });
    auto own_zeros = team.keep([](int) { return 0; });
    for (int64_t tile = team.index(); tile < tiles; tile += team.count()) {
      // Like every back end, it folds the tile in halves: twice within the lanes, and then as a warp does.
      static_assert(kTile == 4 * kWarp);
      const OpenBin term = OpenBin::of(sum(team, [&](int lane) {
        const auto square = [&](int quarter) {
          const float value = gradient[tile * kTile + quarter * kWarp + lane];
          own_zeros[lane] += value == 0 ? 1 : 0;
          return value * value;
        };
        return (square(0) + square(2)) + (square(1) + square(3));
      }));
      // Neighbouring bins have different lanes, so a lane seldom has to close one.
      team.each([&](int lane) {
        if (lane == term.bin % kWarp) open[lane].add(team, term, squares);
      });
    }
    const int team_zeros = sum(team, [&](int lane) { return own_zeros[lane]; });
    team.each([&](int lane) {
      open[lane].close(team, squares);
      if (lane == 0 && team_zeros > 0) team.add(zeros, team_zeros);
    });
  }
};

}  // namespace fullbore::kernels::cuda
