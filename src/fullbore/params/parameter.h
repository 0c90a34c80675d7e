#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fullbore/base/random.h"
#include "fullbore/kernels/kernels.h"
#include "fullbore/params/row_gradient.h"

namespace fullbore {

// A normal distribution, which may be a constant.
struct Initializer {
  double mean = 0;
  double deviation = 0;
  int64_t zero_row = -1;
};

struct ParameterGroup {
  bool decays = true;
  double lr_factor = 1;
};

struct ParameterSpec {
  std::string name;
  std::vector<int64_t> shape;
  Initializer initializer;
  ParameterGroup group;
  bool frozen = false;

  int64_t numel() const { return c10::multiply_integers(shape); }
};

// In fp32 on the host. They depend on the key and the parameter's name alone.
at::Tensor initial_values(const ParameterSpec& spec, RandomKey key);

// A handle to one logical tensor of a model. Every rank has all the handles, and a unit gives storage to
// those that the rank's blocks use. That storage may move between passes, so layers keep the handle and ask
// again.
class Parameter {
 public:
  explicit Parameter(ParameterSpec spec) : spec_(std::move(spec)) {}

  const ParameterSpec& spec() const { return spec_; }
  bool trainable() const { return !spec_.frozen; }

  const at::Tensor& weight() const;
  // The fp32 accumulator.
  const at::Tensor& gradient() const;

  // Adds x[t] to the gradient of the row rows[t]. The rows are on the host, and a negative one is passed
  // over.
  void add_to_rows(const kernels::Kernels& kernels, const at::Tensor& rows, const at::Tensor& x);

 private:
  friend class Unit;

  ParameterSpec spec_;
  at::Tensor weight_;
  at::Tensor gradient_;
  std::optional<RowGradient> rows_;  // Where the parameter is tied.
};

// A parameter's whole value.
using ParameterValues = std::function<at::Tensor(const Parameter&)>;

}  // namespace fullbore
