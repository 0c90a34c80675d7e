#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "fullbore/nn/pass.h"
#include "fullbore/params/extent.h"

// Expert parallelism. A token makes one *row* for each expert that it has chosen. A *lot* is the rows of one
// expert, or of a run of the tokens where a rank has too few experts. Rows go to their experts and come back
// in a few *waves*, each with some lots for every rank, so that one wave travels while another is worked on.
//
// The calls that a rank makes depend only on the numbers of experts and of ranks.
namespace fullbore::nn {

inline Extent experts_of(int rank, int ranks, int64_t experts) {
  return Extent{0, experts}.part(rank, ranks);
}

struct Lot {
  int64_t expert;
  Extent rows;  // Among those that its wave brings. Never empty.
};

struct Wave {
  Extent rows;                    // Those of this rank that leave with it.
  std::vector<int64_t> sent;      // By rank.
  std::vector<int64_t> received;  // By rank.
  std::vector<Lot> lots;          // For this rank's experts.
  std::vector<Extent> arrivals;   // Rows arrive sender by sender. These runs of them are lot by lot.
};

struct Dispatch {
  Tensor token_of_row;   // [tokens * K]
  Tensor rows_of_token;  // [tokens, K]
  std::vector<Wave> waves;
};

// From choices[tokens, K]. Collective.
Dispatch plan_dispatch(const Pass& pass, const Tensor& choices, int64_t experts);

// Fills `out` with an answer to each row of `in`, which holds the lots of that wave.
using ExpertWork = std::function<void(size_t wave, const Tensor& in, const Tensor& out)>;

// Takes the rows to their experts, and returns the answers. A wave that brings nothing is no work.
// Collective.
Tensor round_trip(const Pass& pass, const std::vector<Wave>& waves, const Tensor& rows,
                  const ExpertWork& work);

}  // namespace fullbore::nn
