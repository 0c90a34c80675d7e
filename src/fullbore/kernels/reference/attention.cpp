#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/zeros.h>

#include <limits>

#include "fullbore/kernels/reference/twins.h"

namespace fullbore::kernels::reference {
namespace {

// Between our [B, S, heads, D] and ATen's [B, heads, S, D].
Tensor swap_heads(const Tensor& x) { return x.transpose(1, 2); }

// The answer rests on shapes, types and the device alone, so a backward goes the way that its forward went.
bool suits_flash(const QueryKeyValue& in, const Attention& attention) {
  const Tensor& query = in.query;
  const bool causal_only = attention.window == 0 || attention.window >= query.size(1);
  if (!query.is_cuda() || query.scalar_type() == at::kFloat || query.numel() == 0) return false;
  if (!causal_only || attention.positions.defined() || attention.dropout.probability > 0) return false;
  if (query.size(3) % 8 != 0 || query.size(3) > 128) return false;
  // A GPU that can run cuDNN's attention, which ATen may prefer, can run flash attention too.
  const auto choice = static_cast<at::SDPBackend>(
      at::_fused_sdp_choice(swap_heads(query), swap_heads(in.key), swap_heads(in.value), std::nullopt, 0,
                            /*is_causal=*/true, attention.scale, /*enable_gqa=*/true));
  return choice == at::SDPBackend::flash_attention || choice == at::SDPBackend::cudnn_attention;
}

void flash(const QueryKeyValue& in, float scale, const Tensor& out, const Tensor& log_sum_exp) {
  const auto results = at::_scaled_dot_product_flash_attention(
      swap_heads(in.query), swap_heads(in.key), swap_heads(in.value), 0,
      /*is_causal=*/true, /*return_debug_mask=*/false, scale);
  out.copy_(swap_heads(std::get<0>(results)));
  log_sum_exp.copy_(std::get<1>(results));
}

void flash_backward(const QueryKeyValue& in, float scale, const Tensor& out, const Tensor& log_sum_exp,
                    const Tensor& grad_out, const QueryKeyValue& grads) {
  const int64_t length = out.size(1);
  const Tensor unused_seed = at::zeros({2}, out.options().dtype(at::kLong)).view(at::kUInt64);
  const auto [query, key, value] = at::_scaled_dot_product_flash_attention_backward(
      swap_heads(grad_out), swap_heads(in.query), swap_heads(in.key), swap_heads(in.value), swap_heads(out),
      log_sum_exp, /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, length, length, 0, /*is_causal=*/true, unused_seed,
      unused_seed, scale);
  grads.query.copy_(swap_heads(query));
  grads.key.copy_(swap_heads(key));
  grads.value.copy_(swap_heads(value));
}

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
  if (attention.positions.defined()) hidden = hidden | (age > attention.positions.unsqueeze(1).unsqueeze(3));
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
  if (suits_flash(in, attention)) return flash(in, attention.scale, out, log_sum_exp);

  const auto [query, key, value] = by_head(in);
  const Tensor scores = masked_scores(query, key, attention);
  log_sum_exp.copy_(scores.logsumexp(-1));
  out.copy_(swap_heads(dropped(scores.softmax(-1), attention).matmul(value)));
}

void attend_backward(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
                     const Tensor& log_sum_exp, const Tensor& grad_out, const QueryKeyValue& grads) {
  if (suits_flash(in, attention))
    return flash_backward(in, attention.scale, out, log_sum_exp, grad_out, grads);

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
