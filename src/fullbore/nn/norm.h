#pragma once

#include "fullbore/nn/pass.h"

namespace fullbore::nn {

struct Norm {
  kernels::NormKind kind = kernels::NormKind::Rms;
  float eps = 0;
  Parameter* weight = nullptr;
  Parameter* bias = nullptr;  // Or none.
};

// Over the last dimension.
Tensor normalize(const Pass& pass, const Tensor& x, const Norm& norm);

struct Fork {
  Tensor branch;    // Normalized.
  Tensor residual;  // The input itself.
};

// The start of a residual block. As one node, its backward joins the two gradients without a pass of its own.
Fork fork(const Pass& pass, const Tensor& x, const Norm& norm);

}  // namespace fullbore::nn
