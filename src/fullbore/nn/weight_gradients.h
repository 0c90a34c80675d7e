#pragma once

#include <deque>
#include <vector>

#include "fullbore/nn/operand.h"
#include "fullbore/params/parameter.h"

namespace fullbore::nn {

// The ways in which a layer's operands add to a parameter's gradient. None needs the weights.
using AddGradient = void(const Runtime&, const at::Tensor& input, const at::Tensor& grad_output,
                         Parameter& parameter);
AddGradient add_product;  // gradient += grad_outputᵀ input
AddGradient add_row_sum;  // gradient += the sum of the rows of grad_output
AddGradient add_rows;     // gradient[input[t]] += grad_output[t]

struct DeferredGradient {
  AddGradient* add;
  Operand input;
  Operand grad_output;
  Parameter* parameter;

  void prefetch() const;
};

// The weight gradients of one stage, between I and W. An *entry* is what one backward of one microbatch
// deferred. Entries leave in the order in which they came, so a gradient is summed in that order under any
// schedule.
class WeightGradientQueue {
 public:
  using Entry = std::vector<DeferredGradient>;

  // Starts a backward. The entry of an I `waits`. That of a B does not, so its operands are fetched as they
  // come, behind the rest of the backward.
  void open_entry(bool waits) { waits_ = waits; }
  bool open_entry_waits() const { return waits_; }
  void defer(DeferredGradient gradient);
  void close_entry();

  // For a W.
  Entry take_oldest();
  // For a B.
  Entry take_newest();

  // Counted from the oldest.
  const Entry& at(size_t place) const { return closed_.at(place); }
  size_t size() const { return closed_.size(); }
  // At the end of a step.
  void expect_empty() const;

 private:
  Entry open_;
  bool waits_ = true;
  std::deque<Entry> closed_;
};

void accumulate(const Runtime& runtime, WeightGradientQueue::Entry entry);

}  // namespace fullbore::nn
