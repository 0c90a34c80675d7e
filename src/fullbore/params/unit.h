#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "fullbore/kernels/kernels.h"
#include "fullbore/params/parameter.h"

namespace fullbore {

// Where a parameter lies in the flat buffers of its unit. It starts on a tile and is padded to whole tiles,
// so tiles lie in the tensor's own coordinates.
struct Slot {
  Parameter* parameter;
  int64_t offset;
  int64_t padded_size;

  at::Tensor padded(const at::Tensor& flat) const { return flat.narrow(0, offset, padded_size); }
  at::Tensor shaped(const at::Tensor& flat) const;
};

// The storage of parameters that the same blocks use, all trainable or all frozen: one flat buffer of weights
// and one of fp32 gradients. It is what a collective moves.
class Unit {
 public:
  // `tied`: several blocks use these parameters.
  Unit(const std::vector<Parameter*>& parameters, bool tied, const at::TensorOptions& weights);

  const std::vector<Slot>& slots() const { return slots_; }
  bool trainable() const { return gradient_.defined(); }
  const at::Tensor& weights() const { return weights_; }
  const at::Tensor& gradient() const { return gradient_; }
  int64_t padding() const;

  // Makes the parameters read their weights from `flat`, which is laid out like weights().
  void bind(const at::Tensor& flat);

  // Adds to the gradient the rows that tied parameters have kept apart.
  void flush_rows(const kernels::Kernels& kernels);
  int64_t row_bytes() const;

 private:
  std::vector<Slot> slots_;
  at::Tensor weights_;
  at::Tensor gradient_;
};

}  // namespace fullbore
