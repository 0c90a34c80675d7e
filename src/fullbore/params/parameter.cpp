#include "fullbore/params/parameter.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/full.h>

#include <utility>

#include "fullbore/base/error.h"
#include "fullbore/memory/stream.h"

namespace fullbore {

at::Tensor initial_values(const ParameterSpec& spec, RandomKey key) {
  const Initializer& initializer = spec.initializer;
  at::Tensor values = at::full(spec.shape, initializer.mean, at::kFloat);
  if (initializer.deviation > 0) {
    values.normal_(initializer.mean, initializer.deviation,
                   at::detail::createCPUGenerator(key.with(spec.name).bits()));
  }
  if (initializer.zero_row >= 0) values[initializer.zero_row].zero_();
  return values;
}

at::Tensor Parameter::weight() const {
  FULLBORE_ASSERT(weights_.defined(), spec_.name, " is not at hand: the block that uses it must declare it");
  return weights_.narrow(0, offset_, numel()).view(shape_);
}

Parameter::Accumulator Parameter::accumulator() {
  FULLBORE_ASSERT(gradients_.defined(), spec_.name, " takes no gradient in this pass");
  const at::Tensor sum = gradients_.narrow(0, offset_, numel()).view(shape_);
  return {sum, std::exchange(has_gradient_, true) ? sum : at::Tensor()};
}

at::Tensor Parameter::gradient() {
  const auto [sum, addend] = accumulator();
  return addend.defined() ? sum : sum.zero_();
}

void Parameter::add_to_rows(const Runtime& runtime, const at::Tensor& rows, const at::Tensor& x) {
  if (rows_) {
    rows_->add(runtime, rows, x);
  } else {
    runtime.kernels.add_rows(x, upload(rows, x.device()), gradient());
  }
}

}  // namespace fullbore
