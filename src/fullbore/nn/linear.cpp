#include "fullbore/nn/linear.h"

#include <algorithm>

namespace fullbore::nn {
namespace {

void defer_gradients(const Pass& pass, const Linear& layer, const Saved& input, const Tensor& grad_output) {
  if (trains(layer.weight)) pass.queue.defer({add_product, input, pass.save(grad_output), layer.weight});
  if (trains(layer.bias)) pass.queue.defer({add_row_sum, {}, pass.save(grad_output), layer.bias});
}

// A residual goes with a single layer.
Tensors project(const Pass& pass, const Tensor& x, const std::vector<Linear>& layers,
                const Tensor& residual) {
  const bool trains_weight = std::ranges::any_of(layers, trains, &Linear::weight);
  Operation operation({x, residual}, trains_weight || std::ranges::any_of(layers, trains, &Linear::bias));

  Tensors outputs;
  for (const Linear& layer : layers) {
    at::DimVector sizes(x.sizes());
    sizes.back() = layer.weight->spec().shape[0];
    const Tensor& out = outputs.emplace_back(pass.empty(sizes, x.scalar_type()));
    pass.kernels().matmul(as_rows(x), layer.weight->weight().t(),
                          {.bias = weight_of(layer.bias), .addend = as_rows(residual)}, as_rows(out));
  }

  return operation.finish(
      outputs, [&pass, layers, input = trains_weight ? pass.save(as_rows(x)) : Saved(),
                sizes = x.sizes().vec(), wanted = needs_gradient(x)](const Tensors& grads) {
        const Tensor grad_x = wanted ? pass.empty(sizes, grads[0].scalar_type()) : Tensor();
        const Tensor sum = as_rows(grad_x);
        for (size_t i = 0; i < layers.size(); ++i) {
          const Tensor grad = as_rows(grads[i]);
          if (wanted)
            pass.kernels().matmul(grad, layers[i].weight->weight(), {.addend = i > 0 ? sum : Tensor()}, sum);
          defer_gradients(pass, layers[i], input, grad);
        }
        return Tensors{grad_x, grads[0]};
      });
}

}  // namespace

Tensor linear(const Pass& pass, const Tensor& x, const Linear& layer, const Tensor& residual) {
  return project(pass, x, {layer}, residual)[0];
}

Tensors linears(const Pass& pass, const Tensor& x, const std::vector<Linear>& layers) {
  return project(pass, x, layers, {});
}

}  // namespace fullbore::nn
