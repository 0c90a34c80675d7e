#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

// The library's one door to torch's autograd.
namespace fullbore::nn {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// A node of the graph, while its forward is computed. Until finish(), autograd records nothing.
//
//   Operation operation({x});
//   Tensor y = ...;
//   return operation.finish(y, [=](const Tensors& grads) { return Tensors{...}; });
class Operation {
 public:
  // From a contiguous gradient for each output to a gradient (or none) for each input. It runs at most once,
  // and what it captured is freed right after.
  using Backward = std::function<Tensors(const Tensors&)>;

  // Inputs may be undefined. Weights are not inputs, so a backward that `has_effects`, such as queueing their
  // gradient, must say so to run where no input needs a gradient.
  explicit Operation(Tensors inputs, bool has_effects = false);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

  // The outputs are new tensors, at least one.
  Tensors finish(const Tensors& outputs, Backward backward);
  Tensor finish(const Tensor& output, Backward backward) {
    return finish(Tensors{output}, std::move(backward))[0];
  }

 private:
  Tensors inputs_;
  bool has_effects_;
  bool recording_;
};

inline bool needs_gradient(const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

// Runs the graph behind a scalar, on the calling thread.
void backward(const Tensor& root);

}  // namespace fullbore::nn
