#include "fullbore/nn/linear.h"

#include <algorithm>

#include "fullbore/nn/tensor_parallel.h"

namespace fullbore::nn {
namespace {

void defer_gradients(const Pass& pass, const Linear& layer, const Operand& input, const Tensor& grad_output) {
  if (!trains(layer.weight) && !trains(layer.bias)) return;
  const Operand grad =
      layer.split == Split::Inputs ? save_shared_gradient(pass, grad_output) : pass.save(grad_output);
  if (trains(layer.weight)) pass.queue.defer({add_product, input, grad, layer.weight});
  if (trains(layer.bias)) pass.queue.defer({add_row_sum, {}, grad, layer.bias});
}

// Of terms that the tensor ranks sum, only one may have the bias.
Tensor bias_of(const Pass& pass, const Linear& layer) {
  return layer.split == Split::Inputs && pass.peers.tensor.rank() > 0 ? Tensor() : weight_of(layer.bias);
}

// A residual goes with a single layer.
Tensors project(const Pass& pass, const Tensor& x, const std::vector<Linear>& layers,
                const Tensor& residual) {
  const bool trains_weight = std::ranges::any_of(layers, trains, &Linear::weight);
  Operation operation({x, residual}, trains_weight || std::ranges::any_of(layers, trains, &Linear::bias));

  Tensors outputs;
  for (const Linear& layer : layers) {
    at::DimVector sizes(x.sizes());
    sizes.back() = layer.weight->shape()[0];
    const Tensor& out = outputs.emplace_back(pass.empty(sizes, x.scalar_type()));
    pass.kernels().matmul(as_rows(x), layer.weight->weight().t(),
                          {.bias = bias_of(pass, layer), .addend = as_rows(residual)}, as_rows(out));
  }
  Operand input;
  if (trains_weight)
    input = layers[0].split == Split::Outputs ? save_shared(pass, as_rows(x)) : pass.save(as_rows(x));

  return operation.finish(outputs, [&pass, layers, input, sizes = x.sizes().vec(),
                                    wanted = needs_gradient(x)](const Tensors& grads) {
    const Tensor grad_x = wanted ? pass.empty(sizes, grads[0].scalar_type()) : Tensor();
    const Tensor sum = as_rows(grad_x);
    for (size_t i = 0; i < layers.size(); ++i) {
      const Tensor grad = as_rows(grads[i]);
      defer_gradients(pass, layers[i], input, grad);
      if (wanted)
        pass.kernels().matmul(grad, layers[i].weight->weight(), {.addend = i > 0 ? sum : Tensor()}, sum);
    }
    return Tensors{grad_x, grads[0]};
  });
}

}  // namespace

Tensor linear(const Pass& pass, const Tensor& x, const Linear& layer, const Tensor& residual) {
  if (layer.split == Split::Inputs) return leave(pass, project(pass, x, {layer}, {})[0], residual);
  return project(pass, layer.split == Split::Outputs ? enter(pass, x) : x, {layer}, residual)[0];
}

Tensors linears(const Pass& pass, const Tensor& x, const std::vector<Linear>& layers) {
  return project(pass, layers[0].split == Split::Outputs ? enter(pass, x) : x, layers, {});
}

}  // namespace fullbore::nn
