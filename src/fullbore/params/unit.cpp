#include "fullbore/params/unit.h"

#include <ATen/ops/zeros.h>

#include "fullbore/base/arithmetic.h"
#include "fullbore/kernels/optimizer_kernels.h"

namespace fullbore {

at::Tensor Slot::shaped(const at::Tensor& flat) const {
  return flat.narrow(0, offset, parameter->spec().numel()).view(parameter->spec().shape);
}

Unit::Unit(const std::vector<Parameter*>& parameters, bool tied, const at::TensorOptions& weights) {
  int64_t size = 0;
  for (Parameter* parameter : parameters) {
    slots_.push_back({parameter, size, round_up(parameter->spec().numel(), kernels::kTile)});
    size += slots_.back().padded_size;
  }
  weights_ = at::zeros({size}, weights);
  bind(weights_);

  if (!parameters.front()->trainable()) return;
  gradient_ = at::zeros({size}, weights.dtype(at::kFloat));
  for (const Slot& slot : slots_) {
    slot.parameter->gradient_ = slot.shaped(gradient_);
    if (tied) slot.parameter->rows_.emplace();
  }
}

int64_t Unit::padding() const {
  int64_t padding = 0;
  for (const Slot& slot : slots_) padding += slot.padded_size - slot.parameter->spec().numel();
  return padding;
}

void Unit::bind(const at::Tensor& flat) {
  for (const Slot& slot : slots_) slot.parameter->weight_ = slot.shaped(flat);
}

void Unit::flush_rows(const kernels::Kernels& kernels) {
  for (const Slot& slot : slots_) {
    if (auto& rows = slot.parameter->rows_) rows->flush(kernels, slot.parameter->gradient_);
  }
}

int64_t Unit::row_bytes() const {
  int64_t bytes = 0;
  for (const Slot& slot : slots_) {
    if (const auto& rows = slot.parameter->rows_) bytes += rows->bytes();
  }
  return bytes;
}

}  // namespace fullbore
