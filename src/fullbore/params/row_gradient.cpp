#include "fullbore/params/row_gradient.h"

#include <ATen/ops/tensor.h>

#include <span>

#include "fullbore/memory/stream.h"

namespace fullbore {

void RowGradient::add(const kernels::Kernels& kernels, const at::Tensor& rows, const at::Tensor& x) {
  const at::Tensor slots = rows.clone();
  for (int64_t& entry : std::span(slots.data_ptr<int64_t>(), slots.numel())) {
    if (entry < 0) continue;
    const auto [place, is_new] = slot_of_row_.try_emplace(entry, std::ssize(row_of_slot_));
    if (is_new) row_of_slot_.push_back(entry);
    entry = place->second;
  }
  if (row_of_slot_.empty()) return;
  make_room(x);
  kernels.add_rows(x, upload(slots, x.device()), sums_);
}

void RowGradient::flush(const kernels::Kernels& kernels, const at::Tensor& gradient) {
  if (row_of_slot_.empty()) return;
  const at::Tensor used = sums_.narrow(0, 0, std::ssize(row_of_slot_));
  kernels.add_rows(used, upload(at::tensor(row_of_slot_, at::kLong), gradient.device()), gradient);
  used.zero_();
  slot_of_row_.clear();
  row_of_slot_.clear();
}

void RowGradient::make_room(const at::Tensor& like) {
  const int64_t needed = std::ssize(row_of_slot_);
  if (sums_.defined() && sums_.size(0) >= needed) return;
  // With room to spare, so that the next steps fit too.
  at::Tensor larger = like.new_zeros({needed + needed / 4, like.size(1)}, at::kFloat);
  if (sums_.defined()) larger.narrow(0, 0, sums_.size(0)).copy_(sums_);
  sums_ = std::move(larger);
}

}  // namespace fullbore
