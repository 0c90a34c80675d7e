#pragma once

#include <ATen/core/Tensor.h>

#include "fullbore/base/error.h"
#include "fullbore/kernels/cpu/simd/array.h"

namespace fullbore::kernels::cpu {

inline Type type_of(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  FULLBORE_ASSERT(tensor.is_cpu() && (type == at::kFloat || type == at::kBFloat16 || type == at::kHalf),
                  "a CPU kernel takes fp32, bf16 or fp16, and got ", type, " on ", tensor.device());
  if (type == at::kFloat) return Type::Fp32;
  return type == at::kBFloat16 ? Type::Bf16 : Type::Fp16;
}

// The elements of a contiguous tensor; none if it is undefined.
inline Array array_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  FULLBORE_ASSERT(tensor.is_contiguous(), "a kernel got a tensor of shape ", tensor.sizes(), " and strides ",
                  tensor.strides(), ", which is not contiguous");
  return {tensor.data_ptr(), type_of(tensor)};
}

}  // namespace fullbore::kernels::cpu
