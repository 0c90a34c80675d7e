#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "fullbore/kernels/kernels.h"

// What the files of the reference back end share. No twin waits for the device.
namespace fullbore::kernels::reference {

inline Tensor widen(const Tensor& x) { return x.to(at::kFloat); }

// A host tensor on the device of x. From pinned memory, the copy waits for nothing that is queued there.
inline Tensor beside(const Tensor& x, const Tensor& host) {
  return x.is_cpu() ? host : host.pin_memory().to(x.device(), host.scalar_type(), /*non_blocking=*/true);
}

// The numbers from `first` on, in int64, one for each index of a dimension of x, and shaped to broadcast
// against x.
inline Tensor count_along(const Tensor& x, int64_t dimension, int64_t first = 0) {
  at::DimVector shape(x.dim(), 1);
  shape[dimension] = x.size(dimension);
  return at::arange(first, first + x.size(dimension), x.options().dtype(at::kLong)).view(shape);
}

// What dropout multiplies the elements with these facts by, in fp32. The facts broadcast against each other.
Tensor dropout_factors(const Dropout& dropout, at::TensorList facts);

void attend(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
            const Tensor& log_sum_exp);
void attend_backward(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
                     const Tensor& log_sum_exp, const Tensor& grad_out, const QueryKeyValue& grads);

}  // namespace fullbore::kernels::reference
