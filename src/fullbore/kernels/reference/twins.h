#pragma once

#include <ATen/TensorOperators.h>

#include "fullbore/kernels/kernels.h"

// What the files of the reference back end share. No twin waits for the device.
namespace fullbore::kernels::reference {

inline Tensor widen(const Tensor& x) { return x.to(at::kFloat); }

// What dropout multiplies a tensor of this shape by, in fp32. Each coordinate of an element is one of its
// facts.
Tensor dropout_factors(const Dropout& dropout, at::IntArrayRef shape, at::Device device);

void attend(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
            const Tensor& log_sum_exp);
void attend_backward(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
                     const Tensor& log_sum_exp, const Tensor& grad_out, const QueryKeyValue& grads);

}  // namespace fullbore::kernels::reference
