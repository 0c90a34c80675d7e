#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "fullbore/comm/group.h"

namespace fullbore {

// A reduce-scatter whose bits no transport changes: each rank receives every rank's terms for its own part,
// and adds them one after another, the ranks taken in `order`, in fp32 at least. With `adds` it starts from
// what `sum` holds. The tensors are flat, and `sum` may be this rank's part of `terms`.
void sum_in_order(const Group& group, const at::Tensor& terms, const std::vector<int>& order,
                  const at::Tensor& sum, bool adds);

}  // namespace fullbore
