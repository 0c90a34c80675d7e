#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fullbore/base/random.h"
#include "fullbore/params/row_gradient.h"
#include "fullbore/params/runtime.h"
#include "fullbore/params/slice.h"

namespace fullbore {

// A normal distribution, which may be a constant.
struct Initializer {
  double mean = 0;
  double deviation = 0;
  int64_t zero_row = -1;
};

// How tensor and expert parallelism divide a parameter. By default every tensor rank has all of it, and
// computes the same gradient.
struct Division {
  std::optional<Slice> slice;  // This tensor rank's.
  int sharers = 1;             // With a slice: how many neighbouring tensor ranks have the same one.
  bool partial = false;        // The ranks that have the same slice each compute a term of its gradient.
  int expert_rank = -1;        // Only the replicas of this expert rank have the parameter. -1 is all.
};

struct ParameterSpec {
  std::string name;
  std::vector<int64_t> shape;  // Of the logical tensor.
  Initializer initializer;
  bool decays = true;
  bool frozen = false;
  Division division;

  int64_t numel() const { return c10::multiply_integers(shape); }
  Slice slice() const { return division.slice.value_or(Slice::whole(shape)); }
};

// Of the logical tensor, in fp32 on the host. They depend on the key and the parameter's name alone.
at::Tensor initial_values(const ParameterSpec& spec, RandomKey key);

// A handle to one logical tensor of a model. Every rank has all the handles. A unit lends one storage for
// this rank's slice while a pass runs that needs it, so layers keep the handle and ask again.
class Parameter {
 public:
  explicit Parameter(ParameterSpec spec)
      : spec_(std::move(spec)), shape_(spec_.slice().shape_in(spec_.shape)) {}

  const ParameterSpec& spec() const { return spec_; }
  bool trainable() const { return !spec_.frozen; }
  // Before it gets storage.
  void freeze() { spec_.frozen = true; }
  // Of the slice.
  const std::vector<int64_t>& shape() const { return shape_; }
  int64_t numel() const { return c10::multiply_integers(shape_); }

  at::Tensor weight() const;

  // The fp32 accumulator, to add to.
  at::Tensor gradient();
  // The same for a caller who can overwrite it, which spares clearing and reading a new one.
  struct Accumulator {
    at::Tensor sum;
    at::Tensor addend;  // The sum itself, or none while it holds nothing.
  };
  Accumulator accumulator();

  // Adds x[t] to the gradient of the row rows[t]. The rows are on the host, and a negative one is passed
  // over.
  void add_to_rows(const Runtime& runtime, const at::Tensor& rows, const at::Tensor& x);

 private:
  friend class Unit;

  ParameterSpec spec_;
  std::vector<int64_t> shape_;
  int64_t offset_ = 0;  // In the unit's flat buffers:
  at::Tensor weights_;
  at::Tensor gradients_;
  bool has_gradient_ = false;
  std::optional<RowGradient> rows_;  // Where it is a table.
};

// A parameter's logical tensor.
using ParameterValues = std::function<at::Tensor(const Parameter&)>;

// What a block does with its parameters.
struct ParameterUses {
  std::vector<Parameter*> dense;
  std::vector<Parameter*> tables;  // It only looks rows up, so their gradient is sparse.
};

}  // namespace fullbore
