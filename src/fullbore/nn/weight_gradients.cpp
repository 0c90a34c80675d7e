#include "fullbore/nn/weight_gradients.h"

#include <utility>

#include "fullbore/base/error.h"

namespace fullbore::nn {

void add_product(const kernels::Kernels& kernels, const at::Tensor& input, const at::Tensor& grad_output,
                 Parameter& accumulator) {
  kernels.matmul(grad_output.t(), input, {.addend = accumulator.gradient()}, accumulator.gradient());
}

void add_row_sum(const kernels::Kernels& kernels, const at::Tensor& /*input*/, const at::Tensor& grad_output,
                 Parameter& accumulator) {
  kernels.add_row_sum(grad_output, accumulator.gradient());
}

void add_rows(const kernels::Kernels& kernels, const at::Tensor& input, const at::Tensor& grad_output,
              Parameter& accumulator) {
  accumulator.add_to_rows(kernels, input, grad_output);
}

void WeightGradientQueue::close_entry() { closed_.push_back(std::exchange(open_, {})); }

WeightGradientQueue::Entry WeightGradientQueue::take_oldest() {
  FULLBORE_ASSERT(!closed_.empty(), "A W pass found its weight-gradient queue empty");
  Entry entry = std::move(closed_.front());
  closed_.pop_front();
  return entry;
}

WeightGradientQueue::Entry WeightGradientQueue::take_newest() {
  FULLBORE_ASSERT(!closed_.empty(), "A B pass found its weight-gradient queue empty");
  Entry entry = std::move(closed_.back());
  closed_.pop_back();
  return entry;
}

void WeightGradientQueue::expect_empty() const {
  FULLBORE_ASSERT(closed_.empty() && open_.empty(),
                  "The step ended with weight gradients still queued: ", closed_.size(),
                  " closed entries, and ", open_.size(), " gradients in the open one");
}

void accumulate(const kernels::Kernels& kernels, WeightGradientQueue::Entry entry) {
  for (DeferredGradient& queued : entry) {
    // Moved out, so that each one's operands are free for the next.
    const auto [add, input, grad_output, accumulator] = std::move(queued);
    add(kernels, input.get(), grad_output.get(), *accumulator);
  }
}

}  // namespace fullbore::nn
