#include <limits>

#include "fullbore/kernels/reference/twins.h"

namespace fullbore::kernels::reference {
namespace {

// Between our [B, S, heads, D] and ATen's [B, heads, S, D].
Tensor swap_heads(const Tensor& x) { return x.transpose(1, 2); }

// Each as [B, heads, S, D] in fp32, with the KV heads repeated.
QueryKeyValue by_head(const QueryKeyValue& in) {
  const int64_t group = in.query.size(2) / in.key.size(2);
  const auto repeated = [&](const Tensor& x) {
    return swap_heads(widen(x)).unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
  };
  return {swap_heads(widen(in.query)), repeated(in.key), repeated(in.value)};
}

// From [B, heads, S, D] to the shape of `grad`.
void sum_groups(const Tensor& per_head, const Tensor& grad) {
  const int64_t kv_heads = grad.size(2);
  grad.copy_(swap_heads(per_head.unflatten(1, {kv_heads, per_head.size(1) / kv_heads}).sum(2)));
}

Tensor masked_scores(const Tensor& query, const Tensor& key, const Attention& attention) {
  const Tensor scores = query.matmul(key.mT()).mul_(attention.scale);
  const Tensor age = count_along(scores, 2) - count_along(scores, 3);
  Tensor hidden = age < 0;
  if (attention.window > 0) hidden = hidden | (age >= attention.window);
  if (attention.positions.defined())
    hidden = hidden | (age > beside(scores, attention.positions).unsqueeze(1).unsqueeze(3));
  return scores.masked_fill_(hidden, -std::numeric_limits<float>::infinity());
}

// x is [B, heads, S, S].
Tensor dropped(const Tensor& x, const Attention& attention) {
  const Dropout& dropout = attention.dropout;
  if (dropout.probability == 0) return x;
  return x * dropout_factors(
                 dropout, {count_along(x, 0, dropout.first_sample), count_along(x, 1, attention.first_head),
                           count_along(x, 2), count_along(x, 3)});
}

}  // namespace

void attend(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
            const Tensor& log_sum_exp) {
  const auto [query, key, value] = by_head(in);
  const Tensor scores = masked_scores(query, key, attention);
  log_sum_exp.copy_(scores.logsumexp(-1));
  out.copy_(swap_heads(dropped(scores.softmax(-1), attention).matmul(value)));
}

void attend_backward(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
                     const Tensor& log_sum_exp, const Tensor& grad_out, const QueryKeyValue& grads) {
  const auto [query, key, value] = by_head(in);
  const Tensor grad = swap_heads(widen(grad_out));
  const Tensor probabilities = masked_scores(query, key, attention).sub_(log_sum_exp.unsqueeze(-1)).exp_();
  const Tensor grad_probabilities = dropped(grad.matmul(value.mT()), attention);
  // The mean of grad_probabilities under the probabilities.
  const Tensor expected = (grad * swap_heads(out)).sum(-1, true);
  const Tensor grad_scores = probabilities * (grad_probabilities - expected) * attention.scale;

  const Tensor grad_query = grad_scores.matmul(key);
  const Tensor grad_key = grad_scores.mT().matmul(query);
  sum_groups(dropped(probabilities, attention).mT().matmul(grad), grads.value);
  sum_groups(grad_key, grads.key);
  grads.query.copy_(swap_heads(grad_query));
}

}  // namespace fullbore::kernels::reference
