#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "fullbore/params/extent.h"
#include "fullbore/params/runtime.h"

namespace fullbore {

// The gradient that look-ups give a table, for only the rows that were used. It is far smaller than the table
// to hold and to send.
//
// It also keeps a tied embedding's two parts apart. Were look-ups and head to add into one buffer, the
// schedule would decide the order of their additions.
class RowGradient {
 public:
  // Adds x[t] to the row rows[t]. The rows are on the host, and a negative one is passed over.
  void add(const Runtime& runtime, const at::Tensor& rows, const at::Tensor& x);

  // The row of each *slot*.
  const std::vector<int64_t>& rows() const { return row_of_slot_; }
  // Writes the sums in these slots to out[slots, H].
  void copy_to(const Runtime& runtime, const std::vector<int64_t>& slots, const at::Tensor& out) const;

  // Adds to `gradient`, which holds these `elements` of the flat table. They may start and end within a row.
  void add_to(const Runtime& runtime, const at::Tensor& gradient, const Extent& elements) const;

 private:
  void make_room(const Runtime& runtime, int64_t filled, int64_t width);

  std::unordered_map<int64_t, int64_t> slot_of_row_;
  std::vector<int64_t> row_of_slot_;
  at::Tensor sums_;  // [at least the slots, H] in fp32
};

}  // namespace fullbore
