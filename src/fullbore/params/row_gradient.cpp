#include "fullbore/params/row_gradient.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <bit>
#include <span>

#include "fullbore/memory/stream.h"

namespace fullbore {

void RowGradient::add(const Runtime& runtime, const at::Tensor& rows, const at::Tensor& x) {
  const int64_t filled = std::ssize(row_of_slot_);
  const at::Tensor slots = rows.clone();
  for (int64_t& entry : std::span(slots.data_ptr<int64_t>(), slots.numel())) {
    if (entry < 0) continue;
    const auto [place, is_new] = slot_of_row_.try_emplace(entry, std::ssize(row_of_slot_));
    if (is_new) row_of_slot_.push_back(entry);
    entry = place->second;
  }
  if (row_of_slot_.empty()) return;
  make_room(runtime, filled, x.size(1));
  runtime.kernels.add_rows(x, upload(slots, x.device()), sums_);
}

void RowGradient::make_room(const Runtime& runtime, int64_t filled, int64_t width) {
  const int64_t needed = std::ssize(row_of_slot_);
  if (!sums_.defined() || sums_.size(0) < needed) {
    // In few sizes, so that later steps find them in the pool.
    const auto slots = static_cast<int64_t>(std::bit_ceil(row_of_slot_.size()));
    const at::Tensor larger = runtime.pool.empty({slots, width}, at::kFloat);
    if (filled > 0) larger.slice(0, 0, filled).copy_(sums_.slice(0, 0, filled));
    sums_ = larger;
  }
  sums_.slice(0, filled, needed).zero_();
}

void RowGradient::copy_to(const Runtime& runtime, const std::vector<int64_t>& slots,
                          const at::Tensor& out) const {
  if (slots.empty()) return;
  claim(sums_);
  runtime.kernels.gather_rows(sums_, upload(at::tensor(slots, at::kLong), out.device()), out);
}

void RowGradient::add_to(const Runtime& runtime, const at::Tensor& gradient, const Extent& elements) const {
  if (row_of_slot_.empty()) return;
  const int64_t width = sums_.size(1);
  const at::Tensor sums = sums_.slice(0, 0, std::ssize(row_of_slot_));
  // Rectangle by rectangle: the end of a row, whole rows, the start of a row.
  for (int64_t first = elements.begin; first < elements.end;) {
    const int64_t columns = std::min(width - first % width, elements.end - first);
    const int64_t rows = columns == width ? (elements.end - first) / width : 1;
    const Extent rectangle{first, first + rows * columns};
    const at::Tensor places = at::tensor(row_of_slot_, at::kLong).sub_(first / width);
    runtime.kernels.add_rows(sums.narrow(1, first % width, columns).contiguous(),
                             upload(places.masked_fill_(places.ge(rows), -1), sums.device()),
                             rectangle.in(gradient, elements).view({rows, columns}));
    first = rectangle.end;
  }
}

}  // namespace fullbore
