#pragma once

#include <vector>

#include "fullbore/nn/pass.h"

// Linear layers with a split backward: it computes only the input's gradient, and queues the weights'.
namespace fullbore::nn {

struct Linear {
  Parameter* weight = nullptr;  // [out, in]
  Parameter* bias = nullptr;    // [out] or none
};

// x[..., in] weightᵀ + bias + residual (or none).
Tensor linear(const Pass& pass, const Tensor& x, const Linear& layer, const Tensor& residual = {});

// Several layers on one input. Their backward sums its gradient as it forms the products.
Tensors linears(const Pass& pass, const Tensor& x, const std::vector<Linear>& layers);

}  // namespace fullbore::nn
