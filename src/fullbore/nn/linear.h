#pragma once

#include <cstdint>
#include <vector>

#include "fullbore/nn/pass.h"

// Linear layers with a split backward: it computes only the input's gradient, and queues the weights'.
namespace fullbore::nn {

// Which of a layer's sides the tensor ranks divide. See tensor_parallel.h.
enum class Split : uint8_t {
  None,
  Outputs,  // Column-parallel: it enters a parallel region.
  Inputs,   // Row-parallel: it leaves one. Every rank has the whole bias.
};

struct Linear {
  Parameter* weight = nullptr;  // [out, in]
  Parameter* bias = nullptr;    // [out] or none
  Split split = Split::None;
};

// x[..., in] weightᵀ + bias + residual (or none).
Tensor linear(const Pass& pass, const Tensor& x, const Linear& layer, const Tensor& residual = {});

// Several layers on one input, split by outputs or not at all. Their backward sums its gradient as it forms
// the products.
Tensors linears(const Pass& pass, const Tensor& x, const std::vector<Linear>& layers);

}  // namespace fullbore::nn
