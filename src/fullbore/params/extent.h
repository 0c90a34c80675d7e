#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>

namespace fullbore {

// A run of elements, or of anything else that is numbered.
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }

  // One of `parts` runs, whose sizes differ by one at most.
  Extent part(int64_t index, int64_t parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }
  Extent times(int64_t factor) const { return {begin * factor, end * factor}; }
  Extent operator&(const Extent& other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }

  // These elements of a flat tensor that holds those of `held`.
  at::Tensor in(const at::Tensor& flat, const Extent& held) const {
    return flat.narrow(0, begin - held.begin, size());
  }
  at::Tensor in(const at::Tensor& flat) const { return flat.narrow(0, begin, size()); }

  bool operator==(const Extent&) const = default;
};

}  // namespace fullbore
