#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "fullbore/base/error.h"
#include "fullbore/kernels/cpu/arrays.h"

// The elements of a tensor, once it is known to be what a kernel needs.
namespace fullbore::kernels::cpu {

inline void expect(const at::Tensor& tensor, at::IntArrayRef shape, at::ScalarType type) {
  FULLBORE_ASSERT(tensor.defined(), "a kernel needs ", type, shape, " and got no tensor");
  FULLBORE_ASSERT(
      tensor.is_cpu() && tensor.scalar_type() == type && tensor.sizes() == shape && tensor.is_contiguous(),
      "a CPU kernel needs a contiguous ", type, shape, " and got ", tensor.scalar_type(), tensor.sizes(),
      " with strides ", tensor.strides(), " on ", tensor.device());
}

inline void expect_dimensions(const at::Tensor& tensor, int64_t count) {
  FULLBORE_ASSERT(tensor.dim() == count, "a kernel needs ", count, " dimensions and got ", tensor.sizes());
}

inline Array checked(const at::Tensor& tensor, at::IntArrayRef shape, at::ScalarType type) {
  expect(tensor, shape, type);
  return array_of(tensor);
}

inline Array like(const at::Tensor& model, const at::Tensor& tensor) {
  return checked(tensor, model.sizes(), model.scalar_type());
}

inline Array like_or_none(const at::Tensor& model, const at::Tensor& tensor) {
  return tensor.defined() ? like(model, tensor) : Array{};
}

inline float* floats(const at::Tensor& tensor, at::IntArrayRef shape) {
  return checked(tensor, shape, at::kFloat).as<float>();
}

inline float* floats_or_none(const at::Tensor& tensor, at::IntArrayRef shape) {
  return tensor.defined() ? floats(tensor, shape) : nullptr;
}

// Each is below `limit`, and is either not negative or one that `skips` allows.
template <class Skips>
const int64_t* indices(const at::Tensor& tensor, at::IntArrayRef shape, int64_t limit, const Skips& skips) {
  expect(tensor, shape, at::kLong);
  const auto* first = tensor.const_data_ptr<int64_t>();
  std::for_each_n(first, tensor.numel(), [&](int64_t index) {
    FULLBORE_ASSERT(index < 0 ? skips(index) : index < limit, "the index ", index, " is outside [0, ", limit,
                    ")");
  });
  return first;
}

// The vector code counts on a document never starting before that of an earlier token.
inline const int64_t* positions_or_none(const at::Tensor& tensor, int64_t samples, int64_t length) {
  if (!tensor.defined()) return nullptr;
  expect(tensor, {samples, length}, at::kLong);
  const auto* positions = tensor.const_data_ptr<int64_t>();
  for (int64_t t = 0; t < samples * length; ++t) {
    FULLBORE_ASSERT(positions[t] >= 0 && (t % length == 0 || positions[t] - 1 <= positions[t - 1]), "token ",
                    t, " cannot have the position ", positions[t], " in its document");
  }
  return positions;
}

}  // namespace fullbore::kernels::cpu
