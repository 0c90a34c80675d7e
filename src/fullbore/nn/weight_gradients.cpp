#include "fullbore/nn/weight_gradients.h"

#include <utility>

#include "fullbore/base/error.h"

namespace fullbore::nn {

void add_product(const Runtime& runtime, const at::Tensor& input, const at::Tensor& grad_output,
                 Parameter& parameter) {
  const auto [sum, addend] = parameter.accumulator();
  runtime.kernels.matmul(grad_output.t(), input, {.addend = addend}, sum);
}

void add_row_sum(const Runtime& runtime, const at::Tensor& /*input*/, const at::Tensor& grad_output,
                 Parameter& parameter) {
  runtime.kernels.add_row_sum(grad_output, parameter.gradient());
}

void add_rows(const Runtime& runtime, const at::Tensor& input, const at::Tensor& grad_output,
              Parameter& parameter) {
  parameter.add_to_rows(runtime, input, grad_output);
}

void DeferredGradient::prefetch() const {
  input.prefetch();
  grad_output.prefetch();
}

void WeightGradientQueue::defer(DeferredGradient gradient) {
  if (!waits_) gradient.prefetch();
  open_.push_back(std::move(gradient));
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

void accumulate(const Runtime& runtime, WeightGradientQueue::Entry entry) {
  for (const DeferredGradient& queued : entry) queued.prefetch();
  for (DeferredGradient& queued : entry) {
    // Moved out, so that each one's operands are free for the next.
    const auto [add, input, grad_output, parameter] = std::move(queued);
    add(runtime, input.get(), grad_output.get(), *parameter);
  }
}

}  // namespace fullbore::nn
