#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "fullbore/kernels/kernels.h"

namespace fullbore {

// The look-ups' part of a tied embedding's gradient, for only the rows that were used.
//
// Were look-ups and head to add into one buffer, the schedule would decide the order of their additions. Kept
// apart until the end of the step, they give the same bits on one rank as on two.
class RowGradient {
 public:
  // Adds x[t] to the row rows[t]. The rows are on the host, and a negative one is passed over.
  void add(const kernels::Kernels& kernels, const at::Tensor& rows, const at::Tensor& x);

  // Adds the rows to the whole gradient, and starts again from none.
  void flush(const kernels::Kernels& kernels, const at::Tensor& gradient);

  int64_t bytes() const { return sums_.defined() ? static_cast<int64_t>(sums_.nbytes()) : 0; }

 private:
  void make_room(const at::Tensor& like);

  std::unordered_map<int64_t, int64_t> slot_of_row_;
  std::vector<int64_t> row_of_slot_;
  at::Tensor sums_;  // [at least the slots, H] in fp32
};

}  // namespace fullbore
