#pragma once

#include "fullbore/kernels/kernels.h"

// What torch's CUDA build brings along, and so needs no nvcc: cuBLAS and flash attention.
namespace fullbore::kernels::cuda {

void matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& out);

void attend(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
            const Tensor& log_sum_exp);
void attend_backward(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
                     const Tensor& log_sum_exp, const Tensor& grad_out, const QueryKeyValue& grads);

// Those, and the twins for the rest.
inline Kernels library_kernels() {
  Kernels kernels = reference_kernels();
  kernels.matmul = matmul;
  kernels.attend = attend;
  kernels.attend_backward = attend_backward;
  return kernels;
}

}  // namespace fullbore::kernels::cuda
