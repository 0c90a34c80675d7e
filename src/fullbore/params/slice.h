#pragma once

#include <ATen/core/Tensor.h>

#include <compare>
#include <cstdint>
#include <vector>

namespace fullbore {

// The part of a logical tensor that a tensor rank works with: a range of one dimension.
struct Slice {
  int dim = 0;
  int64_t begin = 0;
  int64_t end = 0;

  // A scalar has no dimension to cut, and counts as one row.
  static Slice whole(const std::vector<int64_t>& shape) { return {0, 0, shape.empty() ? 1 : shape[0]}; }

  int64_t size() const { return end - begin; }
  at::Tensor of(const at::Tensor& logical) const {
    return logical.dim() == 0 ? logical : logical.slice(dim, begin, end);
  }
  std::vector<int64_t> shape_in(std::vector<int64_t> logical) const {
    if (!logical.empty()) logical[dim] = size();
    return logical;
  }

  auto operator<=>(const Slice&) const = default;
};

}  // namespace fullbore
