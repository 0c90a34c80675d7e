#pragma once

#include <ATen/ATen.h>

#include <deque>

#include "fullbore/base/exact_sum.h"
#include "fullbore/nn/pass.h"
#include "fullbore/params/unit.h"
#include "support/device.h"

namespace fullbore::testing {

// All that a layer needs, without an engine.
class Workbench {
 public:
  explicit Workbench(World world = {}, const Layout& layout = {}) : mesh(std::move(world), layout) {}

  Parameter* parameter(std::vector<int64_t> shape, bool frozen = false) {
    Parameter& parameter =
        parameters_.emplace_back(ParameterSpec{.name = "p", .shape = std::move(shape), .frozen = frozen});
    const Unit unit({&parameter});
    unit.bind_weights(at::randn({unit.extent().size()}, runtime.options(at::kFloat)));
    unit.bind_gradient(runtime.pool.empty({unit.extent().size()}, at::kFloat));
    return &parameter;
  }

  at::Tensor input(at::IntArrayRef shape) const {
    return at::randn(shape, runtime.options(at::kFloat)).requires_grad_();
  }

  void weight_pass() { nn::accumulate(runtime, queue.take_oldest()); }

  double reported_loss() const {
    const at::Tensor bins = loss.bins.cpu();
    return exact_sum::total(
        std::span<const int64_t, exact_sum::kBins>(bins.const_data_ptr<int64_t>(), exact_sum::kBins));
  }

  Runtime runtime{device(), at::kFloat, {.poison = true}};
  Mesh mesh;
  nn::Peers peers{runtime, mesh};
  SavedTensors saved;
  nn::WeightGradientQueue queue;
  nn::StepLoss loss{.bins = at::zeros({exact_sum::kBins}, runtime.options(at::kLong))};
  nn::Pass pass{runtime, peers, saved, queue, loss, {}, RandomKey(0)};

 private:
  std::deque<Parameter> parameters_;
};

}  // namespace fullbore::testing
