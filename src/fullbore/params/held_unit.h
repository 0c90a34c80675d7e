#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "fullbore/params/sharded_gradient.h"
#include "fullbore/params/sharded_weights.h"

namespace fullbore {

// Whole tiles of one parameter that this rank has state for. The optimizer, offload and checkpoints all work
// piece by piece, so none of them needs memory that grows with a tensor.
struct Piece {
  static constexpr int64_t kMaxSize = 1 << 22;

  const Parameter* parameter;
  Extent padded;    // In the unit.
  Extent elements;  // In the parameter's slice, without padding.
  bool primary;     // Of all the ranks that have these elements, exactly one says so.
};

// A unit that this rank has.
struct HeldUnit {
  // The `first_copy` is the one that counts among the ranks of a replica.
  HeldUnit(const std::vector<Parameter*>& parameters, bool tables, const Owners& owners, Copies copies,
           bool first_copy, const Runtime& runtime, Stream& reductions);
  HeldUnit(const HeldUnit&) = delete;
  HeldUnit& operator=(const HeldUnit&) = delete;

  Unit unit;
  ShardedWeights weights;
  std::optional<ShardedGradient> gradient;  // Unless it is frozen.
  std::vector<Piece> pieces;
};

}  // namespace fullbore
