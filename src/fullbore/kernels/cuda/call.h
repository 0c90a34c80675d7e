#pragma once

#include <ATen/core/Tensor.h>

#include "fullbore/base/error.h"
#include "fullbore/kernels/cuda/chunks.h"

namespace fullbore::kernels::cuda {

inline void expect_tensor(const at::Tensor& tensor, at::IntArrayRef shape, at::ScalarType type,
                          at::Device device) {
  FULLBORE_ASSERT(tensor.defined(), "a kernel needs ", type, shape, " and got no tensor");
  FULLBORE_ASSERT(tensor.device() == device && tensor.scalar_type() == type && tensor.sizes() == shape &&
                      tensor.is_contiguous(),
                  "a kernel on ", device, " needs a contiguous ", type, shape, " and got ",
                  tensor.scalar_type(), tensor.sizes(), " with strides ", tensor.strides(), " on ",
                  tensor.device());
}

// One call of a kernel on elements of type T. It hands out the memory of tensors that are what the kernel
// needs, and on the device of a *model* among them.
template <class T>
class Call {
 public:
  explicit Call(const at::Tensor& model) : model_(model) {}

  template <class Element = T>
  Element* get(const at::Tensor& tensor, at::IntArrayRef shape) const {
    expect_tensor(tensor, shape, c10::CppTypeToScalarType<Element>::value, model_.device());
    return static_cast<Element*>(tensor.data_ptr());
  }

  template <class Element = T>
  Element* get_or_none(const at::Tensor& tensor, at::IntArrayRef shape) const {
    return tensor.defined() ? get<Element>(tensor, shape) : nullptr;
  }

  // In the shape of the model.
  T* like(const at::Tensor& tensor) const { return get(tensor, model_.sizes()); }
  T* like_or_none(const at::Tensor& tensor) const { return get_or_none(tensor, model_.sizes()); }

 private:
  const at::Tensor& model_;
};

// Runs on the model's device the kernel that make(Call<T>) returns, where T is the model's type. A Launcher
// has a static launch(kernel, device).
template <class Launcher, class Make>
void launch_for(const at::Tensor& model, const Make& make) {
  const at::ScalarType type = model.scalar_type();
  if (type == at::kBFloat16) return Launcher::launch(make(Call<Bf16>(model)), model.device());
  if (type == at::kHalf) return Launcher::launch(make(Call<Fp16>(model)), model.device());
  Launcher::launch(make(Call<float>(model)), model.device());
}

}  // namespace fullbore::kernels::cuda
