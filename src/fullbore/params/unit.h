#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "fullbore/params/extent.h"
#include "fullbore/params/parameter.h"

namespace fullbore {

// Where a parameter's slice lies in the flat buffers of its unit. It starts on a tile and is padded to whole
// tiles, so tiles lie in the tensor's own coordinates.
struct Slot {
  Parameter* parameter;
  Extent elements;
  Extent padded;
};

// Parameters that are used and divided alike, laid out in one flat buffer. It is what a collective moves.
class Unit {
 public:
  // The size is such that each of so many shards has whole tiles. `tables` get sparse gradients from
  // look-ups.
  explicit Unit(const std::vector<Parameter*>& parameters, int shards = 1, bool tables = false);

  const std::vector<Slot>& slots() const { return slots_; }
  Extent extent() const { return {0, size_}; }

  // Lends the parameters a flat buffer, or with none takes it back.
  void bind_weights(const at::Tensor& flat) const;
  void bind_gradient(const at::Tensor& flat) const;

  // Zeroes what no pass has written to the gradient, and has the next pass start another.
  void seal_gradient(const at::Tensor& flat) const;
  // By slot, what look-ups have added since the last call.
  std::vector<RowGradient> take_rows() const;

 private:
  std::vector<Slot> slots_;
  int64_t size_ = 0;
};

}  // namespace fullbore
