#include "fullbore/nn/head.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "fullbore/base/arithmetic.h"
#include "fullbore/memory/stream.h"
#include "fullbore/nn/embedding.h"
#include "fullbore/nn/tensor_parallel.h"

namespace fullbore::nn {
namespace {

// The same on all tensor ranks, whose slices may differ by a row.
int64_t tokens_within_limit(const Head& head, int tensor_ranks) {
  return head.logits_limit / (ceil_div(head.weight->spec().shape[0], tensor_ranks) * int64_t{sizeof(float)});
}

// In fp32 whatever the model's type: bf16 would round GPT-2's logits, which lie near -100, to halves.
Tensor logits_of(const Pass& pass, const Tensor& x, const Head& head) {
  Tensor logits = pass.empty({x.size(0), head.weight->shape()[0]}, at::kFloat);
  pass.kernels().matmul(x, head.weight->weight().t(), {}, logits);
  return logits;
}

// The cross-entropy where each tensor rank has the classes of its slice. Only two numbers a token travel.
void score_in_slices(const Pass& pass, const Tensor& logits, const Tensor& targets, const Slice& classes,
                     const Tensor& grad_logits) {
  const Tensor own = pass.empty({2, logits.size(0)}, at::kFloat);
  pass.kernels().log_sum_exp(logits, own[0]);
  const Tensor columns = targets.clamp(classes.begin, classes.end - 1);
  own[1]
      .copy_(logits.gather(1, (columns - classes.begin).unsqueeze(1)).squeeze(1))
      .masked_fill_(columns != targets, 0);

  const Tensor all = pass.peers.tensor.all_gather(own).to(at::kDouble);
  const Tensor log_sum_exp = all.select(1, 0).logsumexp(0);
  const Tensor losses = (log_sum_exp - all.select(1, 1).sum(0)).to(at::kFloat);
  if (pass.peers.tensor.rank() == 0) pass.report(losses.masked_fill_(targets == kernels::kIgnoredTarget, 0));
  pass.kernels().softmax_gradient(logits, log_sum_exp.to(at::kFloat), targets, classes.begin,
                                  pass.loss.gradient_scale, grad_logits);
}

// Reports the losses, and returns the logits' gradient in the model's type.
Tensor score(const Pass& pass, const Tensor& logits, const Tensor& targets, const Head& head) {
  const at::ScalarType type = pass.runtime.dtype;
  Tensor grad_logits = type == at::kFloat ? logits : pass.empty(logits.sizes(), type);
  if (pass.peers.tensor.size() > 1) {
    score_in_slices(pass, logits, targets, head.weight->spec().slice(), grad_logits);
  } else {
    const Tensor losses = pass.empty({logits.size(0)}, at::kFloat);
    pass.kernels().cross_entropy(logits, targets, pass.loss.gradient_scale, losses, grad_logits);
    pass.report(losses);
  }
  return grad_logits;
}

// With a grad_x to write, it also adds to the weight's gradient.
void score_in_chunks(const Pass& pass, const Tensor& x, const Tensor& targets, const Head& head,
                     const Tensor& grad_x = {}) {
  const int64_t tokens = x.size(0);
  const int64_t chunks =
      ceil_div(tokens, std::max(Head::kLeastChunk, tokens_within_limit(head, pass.peers.tensor.size())));
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const auto part = [&](const Tensor& whole) { return Extent{0, tokens}.part(chunk, chunks).in(whole); };
    const Tensor grad_logits = score(pass, logits_of(pass, part(x), head), part(targets), head);
    if (!grad_x.defined()) continue;
    pass.kernels().matmul(grad_logits, head.weight->weight(), {}, part(grad_x));
    if (trains(head.weight)) add_product(pass.runtime, part(x), grad_logits, *head.weight);
  }
}

}  // namespace

bool Head::works_in_chunks(int64_t tokens, int tensor_ranks) const {
  return tokens > tokens_within_limit(*this, tensor_ranks);
}

Tensor head_loss(const Pass& pass, const Tensor& stream, const Tensor& targets, const Head& head) {
  require_rows(targets.masked_fill(targets.eq(kernels::kIgnoredTarget), 0), *head.weight);
  const Tensor x = enter(pass, stream);
  const Tensor flat_targets = upload(targets.contiguous().flatten(), x.device());
  if (!pass.training) {
    score_in_chunks(pass, as_rows(x), flat_targets, head);
    return pass.empty({}, at::kFloat);
  }
  Operation operation({x}, /*has_effects=*/true);
  const Saved logits = pass.can_defer ? pass.save(logits_of(pass, as_rows(x), head)) : Saved();

  return operation.finish(pass.empty({}, at::kFloat),
                          [&pass, head, flat_targets, logits, input = save_shared(pass, as_rows(x)),
                           sizes = x.sizes().vec()](const Tensors&) {
                            const Tensor grad_x = pass.empty(sizes, pass.runtime.dtype);
                            if (!pass.can_defer) {
                              score_in_chunks(pass, input.get(), flat_targets, head, as_rows(grad_x));
                              return Tensors{grad_x};
                            }
                            if (trains(head.weight) && !pass.queue.open_entry_waits()) input.prefetch();
                            const Tensor grad_logits = score(pass, logits.get(), flat_targets, head);
                            pass.kernels().matmul(grad_logits, head.weight->weight(), {}, as_rows(grad_x));
                            if (trains(head.weight))
                              pass.queue.defer({add_product, input, pass.save(grad_logits), head.weight});
                            return Tensors{grad_x};
                          });
}

Tensor last_logits(const Pass& pass, const Tensor& x, const Head& head) {
  return logits_of(pass, x.select(1, -1), head);
}

}  // namespace fullbore::nn
