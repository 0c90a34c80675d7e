#pragma once

#include <deque>
#include <vector>

#include "fullbore/kernels/kernels.h"
#include "fullbore/memory/saved.h"
#include "fullbore/params/parameter.h"

namespace fullbore::nn {

// The ways in which a layer's operands add to a parameter's gradient. None needs the weights.
using AddGradient = void(const kernels::Kernels&, const at::Tensor& input, const at::Tensor& grad_output,
                         Parameter& accumulator);
AddGradient add_product;  // accumulator += grad_outputᵀ input
AddGradient add_row_sum;  // accumulator += the sum of the rows of grad_output
AddGradient add_rows;     // accumulator[input[t]] += grad_output[t]

struct DeferredGradient {
  AddGradient* add;
  Saved input;
  Saved grad_output;
  Parameter* accumulator;
};

// The weight gradients of one stage, between I and W. An *entry* is what one backward of one microbatch
// deferred. Entries leave in the order in which they came, so a gradient is summed in that order under any
// schedule.
class WeightGradientQueue {
 public:
  using Entry = std::vector<DeferredGradient>;

  // To the open entry.
  void defer(DeferredGradient gradient) { open_.push_back(std::move(gradient)); }

  // Ends an I.
  void close_entry();
  // For a W.
  Entry take_oldest();
  // For a B, whose own entry does not wait.
  Entry take_newest();

  size_t size() const { return closed_.size(); }
  // At the end of a step.
  void expect_empty() const;

 private:
  Entry open_;
  std::deque<Entry> closed_;
};

void accumulate(const kernels::Kernels& kernels, WeightGradientQueue::Entry entry);

}  // namespace fullbore::nn
