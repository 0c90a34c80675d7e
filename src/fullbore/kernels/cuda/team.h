#pragma once

#include <algorithm>
#include <cstdint>

#include "fullbore/base/arithmetic.h"

// A CUDA kernel is a struct of its arguments, with a grid() and a *body*, operator()(team). A *team* is some
// threads, its *lanes*, that work on one row or tile. A body speaks for the whole team, and the lanes do what
// it hands to these:
//
//   team.each(work)                       work(lane)
//   team.keep(work)                       the same, and [lane] of the result is what that lane returned
//   team.reduce(neutral, combine, work)   what the lanes return, combined in an order that only their number
//                                         decides
//   team.add(counter, amount)             for a lane: adds to an integer that other teams add to
//
// It is number team.index() of team.count(), and has team.lanes(). Only reduce() makes the lanes wait for
// each other, and nothing else passes between them.
//
// launch.cu gives each lane a thread. The tests run the same bodies with a loop over the lanes.
#ifdef __CUDACC__
#define FULLBORE_BODY __device__ __forceinline__
#define FULLBORE_UNROLL _Pragma("unroll")
#else
#define FULLBORE_BODY inline
#define FULLBORE_UNROLL
#endif

namespace fullbore::kernels::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMostLanes = 1024;

// It follows from shapes alone, so no result depends on the model of GPU.
struct Grid {
  int64_t teams;
  int lanes;  // Whole warps, up to kMostLanes.
};

// The smallest team that has so many lanes, but none larger than `most`.
constexpr int lanes_for(int64_t wanted, int most) {
  return static_cast<int>(std::clamp<int64_t>(round_up(wanted, kWarp), kWarp, most));
}

template <class Team, class Work>
FULLBORE_BODY auto sum(const Team& team, const Work& work) {
  using Term = decltype(work(0));
  return team.reduce(Term{}, [](Term a, Term b) { return a + b; }, work);
}

// For two sums at the price of one wait.
struct Pair {
  float first = 0;
  float second = 0;

  FULLBORE_BODY Pair operator+(Pair other) const { return {first + other.first, second + other.second}; }
};

}  // namespace fullbore::kernels::cuda
