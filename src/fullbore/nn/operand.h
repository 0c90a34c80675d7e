#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

#include "fullbore/comm/lane.h"
#include "fullbore/memory/saved.h"

namespace fullbore::nn {

// What a W pass multiplies: a saved tensor, or this rank's share of the rows of one, to be gathered again.
// Copies of an operand gather once.
class Operand {
 public:
  Operand() = default;
  Operand(Saved whole) : saved_(std::move(whole)) {}  // NOLINT(google-explicit-constructor)
  // The shares are equally long, and the whole is their first `rows` rows.
  Operand(Saved share, int64_t rows, Lane& lane, const Pool& pool);

  void swap_out(Tier& tier) const { saved_.swap_out(tier); }
  // Starts to make it whole and resident. All tensor ranks call this, or get(), at the same point.
  void prefetch() const;
  at::Tensor get() const;

 private:
  struct Gather;

  Saved saved_;
  std::shared_ptr<Gather> gather_;
};

}  // namespace fullbore::nn
