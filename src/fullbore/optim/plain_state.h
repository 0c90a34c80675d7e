#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "fullbore/kernels/optimizer_kernels.h"
#include "fullbore/params/slice.h"

namespace fullbore {

// Some elements of a logical tensor: `count` of them from `offset` on, in the row-major order of a slice. The
// offset is a multiple of kernels::kTile, and so is the count unless it reaches the slice's end.
struct Region {
  std::string name;
  std::vector<int64_t> shape;  // Of the logical tensor.
  Slice slice;
  int64_t offset = 0;
  int64_t count = 0;
  bool frozen = false;
};

// What training knows of a region, in a form that no layout and no kind of master shows in. The tensors are
// flat, on the host, and padded with zeros to whole tiles.
struct PlainState {
  at::Tensor master;  // fp32
  // As fp32, bf16 or codes, with no tie bits in the signs of the second. A frozen region has none.
  kernels::Moment first;
  kernels::Moment second;
};

}  // namespace fullbore
