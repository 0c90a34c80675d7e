#include "fullbore/nn/weight_gradients.h"

#include <utility>

#include "fullbore/base/error.h"

namespace fullbore::nn {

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
    const auto [kind, input, grad_output, accumulator] = std::move(queued);
    switch (kind) {
      case DeferredGradient::Kind::Product:
        kernels.matmul(grad_output.get().t(), input.get(), {.addend = accumulator->gradient()},
                       accumulator->gradient());
        break;
      case DeferredGradient::Kind::RowSum:
        kernels.add_row_sum(grad_output.get(), accumulator->gradient());
        break;
      case DeferredGradient::Kind::Rows:
        accumulator->add_to_rows(kernels, input.get(), grad_output.get());
        break;
    }
  }
}

}  // namespace fullbore::nn
