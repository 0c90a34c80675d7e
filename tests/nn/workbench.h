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
  Parameter* parameter(std::vector<int64_t> shape, bool frozen = false) {
    Parameter& parameter =
        parameters_.emplace_back(ParameterSpec{.name = "p", .shape = std::move(shape), .frozen = frozen});
    units_.emplace_back(std::vector{&parameter}, /*tied=*/false, runtime.options(at::kFloat));
    parameter.weight().normal_();
    return &parameter;
  }

  at::Tensor input(at::IntArrayRef shape) const {
    return at::randn(shape, runtime.options(at::kFloat)).requires_grad_();
  }

  void weight_pass() { nn::accumulate(runtime.kernels, queue.take_oldest()); }

  double reported_loss() const {
    const at::Tensor bins = loss.bins.cpu();
    return exact_sum::total(
        std::span<const int64_t, exact_sum::kBins>(bins.const_data_ptr<int64_t>(), exact_sum::kBins));
  }

  Runtime runtime{device(), at::kFloat, {.poison = true}};
  SavedTensors saved;
  nn::WeightGradientQueue queue;
  nn::StepLoss loss{.bins = at::zeros({exact_sum::kBins}, runtime.options(at::kLong))};
  nn::Pass pass{runtime, saved, queue, loss, {}, RandomKey(0)};

 private:
  std::deque<Parameter> parameters_;
  std::deque<Unit> units_;
};

}  // namespace fullbore::testing
