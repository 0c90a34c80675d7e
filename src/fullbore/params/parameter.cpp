#include "fullbore/params/parameter.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/full.h>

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

const at::Tensor& Parameter::weight() const {
  FULLBORE_ASSERT(weight_.defined(), spec_.name,
                  " is not on this rank: the block that uses it must declare it");
  return weight_;
}

const at::Tensor& Parameter::gradient() const {
  FULLBORE_ASSERT(gradient_.defined(), spec_.name, " has no gradient on this rank");
  return gradient_;
}

void Parameter::add_to_rows(const kernels::Kernels& kernels, const at::Tensor& rows, const at::Tensor& x) {
  if (rows_) {
    rows_->add(kernels, rows, x);
  } else {
    kernels.add_rows(x, upload(rows, x.device()), gradient());
  }
}

}  // namespace fullbore
