#include "fullbore/nn/head.h"

#include <algorithm>

#include "fullbore/base/arithmetic.h"
#include "fullbore/memory/stream.h"

namespace fullbore::nn {
namespace {

// A chunk streams the whole weight and its gradient through the cache, which fewer tokens would not pay for.
constexpr int64_t kLeastChunk = 256;

int64_t tokens_within_limit(const Head& head) {
  return head.logits_limit / (head.weight->spec().shape[0] * int64_t{sizeof(float)});
}

// In fp32 whatever the model's type: bf16 would round GPT-2's logits, which lie near -100, to halves.
Tensor logits_of(const Pass& pass, const Tensor& x, const Head& head) {
  Tensor logits = pass.empty({x.size(0), head.weight->spec().shape[0]}, at::kFloat);
  pass.kernels().matmul(x, head.weight->weight().t(), {}, logits);
  return logits;
}

// Reports the losses, writes grad_x, and returns the weight's gradient for the caller to queue or to add.
WeightGradientQueue::Entry backward_from(const Pass& pass, const Tensor& logits, const Tensor& x,
                                         const Tensor& targets, const Head& head, const Tensor& grad_x) {
  const Tensor losses = pass.empty({x.size(0)}, at::kFloat);
  const Tensor grad_logits =
      x.scalar_type() == at::kFloat ? logits : pass.empty(logits.sizes(), x.scalar_type());
  pass.kernels().cross_entropy(logits, targets, pass.loss.gradient_scale, losses, grad_logits);
  pass.report(losses);
  pass.kernels().matmul(grad_logits, head.weight->weight(), {}, grad_x);
  if (!trains(head.weight)) return {};
  return {{add_product, pass.save(x), pass.save(grad_logits), head.weight}};
}

void backward_in_chunks(const Pass& pass, const Tensor& x, const Tensor& targets, const Head& head,
                        const Tensor& grad_x) {
  const int64_t tokens = x.size(0);
  const int64_t chunks = ceil_div(tokens, std::max(kLeastChunk, tokens_within_limit(head)));
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const auto part = [&](const Tensor& whole) {
      return whole.slice(0, tokens * chunk / chunks, tokens * (chunk + 1) / chunks);
    };
    accumulate(pass.kernels(), backward_from(pass, logits_of(pass, part(x), head), part(x), part(targets),
                                             head, part(grad_x)));
  }
}

}  // namespace

bool Head::works_in_chunks(int64_t tokens) const { return tokens > tokens_within_limit(*this); }

Tensor head_loss(const Pass& pass, const Tensor& x, const Tensor& targets, const Head& head) {
  Operation operation({x}, /*has_effects=*/true);
  const Saved logits =
      head.works_in_chunks(targets.numel()) ? Saved() : pass.save(logits_of(pass, as_rows(x), head));

  return operation.finish(
      pass.empty({}, at::kFloat), [&pass, head, targets, logits, input = pass.save(x)](const Tensors&) {
        const Tensor grad_x = pass.empty_like(input.get());
        const Tensor rows = as_rows(input.get());
        const Tensor flat_targets = upload(targets.contiguous().flatten(), rows.device());
        if (head.works_in_chunks(targets.numel())) {
          backward_in_chunks(pass, rows, flat_targets, head, as_rows(grad_x));
        } else {
          for (DeferredGradient& gradient :
               backward_from(pass, logits.get(), rows, flat_targets, head, as_rows(grad_x))) {
            pass.queue.defer(std::move(gradient));
          }
        }
        return Tensors{grad_x};
      });
}

}  // namespace fullbore::nn
