#include <ATen/SDPBackend.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "fullbore/base/error.h"
#include "fullbore/kernels/cuda/library.h"
#include "fullbore/kernels/reference/twins.h"

namespace fullbore::kernels::cuda {
namespace {

// Its dropout draws from a generator's stream, which would tie the mask to the layout.
bool suits_flash(const QueryKeyValue& in, const Attention& attention) {
  const int64_t head_size = in.query.size(3);
  if (in.query.scalar_type() == at::kFloat || in.query.numel() == 0) return false;
  if (attention.dropout.probability > 0) return false;
  // Some GPUs lack the shared memory for a backward between the two.
  if (head_size % 8 != 0 || (head_size > 192 && head_size != 256)) return false;
  // A GPU that can run cuDNN's attention, which ATen may prefer, can run flash attention too.
  const auto choice = static_cast<at::SDPBackend>(
      at::_fused_sdp_choice(in.query.transpose(1, 2), in.key.transpose(1, 2), in.value.transpose(1, 2),
                            std::nullopt, 0, /*is_causal=*/true, attention.scale, /*enable_gqa=*/true));
  return choice == at::SDPBackend::flash_attention || choice == at::SDPBackend::cudnn_attention;
}

// The *sequences* that flash attention sees: the rows, or the documents that they are packed with.
//
// Each token of padding is a document, and the backward takes memory for 128 tokens more than a sequence has.
// So a run of such *loners*, which see only themselves, is passed off as one sequence, and the twin then
// writes over their results.
class Sequences {
 public:
  Sequences(const Tensor& query, const Tensor& positions) : samples_(query.size(0)), longest_(query.size(1)) {
    if (!positions.defined()) return;
    const std::vector<int32_t> documents = borders_of(positions, query);
    std::vector<int32_t> borders;
    std::vector<int64_t> loners;
    for (size_t i = 0; i + 1 < documents.size(); ++i) {
      const bool alone = documents[i + 1] == documents[i] + 1;
      if (!alone || loners.empty() || loners.back() != documents[i] - 1) borders.push_back(documents[i]);
      if (alone) loners.push_back(documents[i]);
    }
    borders.push_back(documents.back());

    longest_ = 0;
    for (size_t i = 1; i < borders.size(); ++i)
      longest_ = std::max<int64_t>(longest_, borders[i] - borders[i - 1]);
    borders_ = reference::beside(query, at::tensor(borders, at::kInt));
    if (!loners.empty()) loners_ = reference::beside(query, at::tensor(loners, at::kLong));
  }

  const Tensor& borders() const { return borders_; }  // None for whole rows.
  int64_t longest() const { return longest_; }

  // Flash attention takes documents as [tokens, heads, D], and has their log_sum_exp as [heads, tokens].
  Tensor tokens(const Tensor& x) const { return borders_.defined() ? x.flatten(0, 1) : x; }
  Tensor flash_sums(const Tensor& ours) const {
    return borders_.defined() ? ours.transpose(0, 1).flatten(1).contiguous() : ours;
  }
  Tensor our_sums(const Tensor& flash) const {
    return borders_.defined() ? flash.unflatten(1, {samples_, -1}).transpose(0, 1) : flash;
  }

  // Between [B, S, ...] and the loners, as samples of one token each.
  bool has_loners() const { return loners_.defined(); }
  Tensor loners_of(const Tensor& x) const { return x.flatten(0, 1).index_select(0, loners_).unsqueeze(1); }
  QueryKeyValue loners_of(const QueryKeyValue& in) const {
    return {loners_of(in.query), loners_of(in.key), loners_of(in.value)};
  }
  void put_loners(const Tensor& own, const Tensor& x) const {
    x.flatten(0, 1).index_copy_(0, loners_, own.squeeze(1));
  }
  void put_sums_of_loners(const Tensor& own, const Tensor& flash) const {
    flash.index_copy_(1, loners_, own.squeeze(2).t());
  }

 private:
  // Among all tokens, the first of each document, and then their number.
  static std::vector<int32_t> borders_of(const Tensor& positions, const Tensor& query) {
    const int64_t length = query.size(1);
    FULLBORE_ASSERT(positions.is_cpu() && positions.sizes() == query.sizes().slice(0, 2), "attention on ",
                    query.sizes(), " got positions ", positions.sizes(), " on ", positions.device());
    const auto position = positions.accessor<int64_t, 2>();
    std::vector<int32_t> borders;
    for (int64_t row = 0; row < query.size(0); ++row) {
      for (int64_t token = 0; token < length; ++token) {
        const bool opens = token == 0 || position[row][token] == 0;
        FULLBORE_ASSERT(opens || position[row][token] == position[row][token - 1] + 1, "token ",
                        row * length + token, " cannot have the position ", position[row][token],
                        " in its document");
        if (opens) borders.push_back(static_cast<int32_t>(row * length + token));
      }
    }
    borders.push_back(static_cast<int32_t>(positions.numel()));
    return borders;
  }

  int64_t samples_;
  int64_t longest_;
  Tensor borders_;
  Tensor loners_;
};

// The keys that a query sees before its own.
std::optional<int64_t> reach_of(const Attention& attention, const Sequences& sequences) {
  const bool limits = attention.window > 0 && attention.window < sequences.longest();
  return limits ? std::optional(attention.window - 1) : std::nullopt;
}

}  // namespace

void attend(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
            const Tensor& log_sum_exp) {
  if (!suits_flash(in, attention)) return reference::attend(in, attention, out, log_sum_exp);

  const Sequences sequences(in.query, attention.positions);
  const auto borders = sequences.borders().defined() ? std::optional(sequences.borders()) : std::nullopt;
  const auto results = at::_flash_attention_forward(
      sequences.tokens(in.query), sequences.tokens(in.key), sequences.tokens(in.value), borders, borders,
      sequences.longest(), sequences.longest(), /*dropout_p=*/0, /*is_causal=*/true,
      /*return_debug_mask=*/false, attention.scale, reach_of(attention, sequences));
  sequences.tokens(out).copy_(std::get<0>(results));
  const Tensor& sums = std::get<1>(results);

  if (sequences.has_loners()) {
    const Tensor own = sequences.loners_of(out);
    const Tensor own_sums = sums.new_empty({own.size(0), own.size(2), 1});
    reference::attend(sequences.loners_of(in), {.scale = attention.scale}, own, own_sums);
    sequences.put_loners(own, out);
    sequences.put_sums_of_loners(own_sums, sums);
  }
  log_sum_exp.copy_(sequences.our_sums(sums));
}

void attend_backward(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
                     const Tensor& log_sum_exp, const Tensor& grad_out, const QueryKeyValue& grads) {
  if (!suits_flash(in, attention))
    return reference::attend_backward(in, attention, out, log_sum_exp, grad_out, grads);

  const Sequences sequences(in.query, attention.positions);
  const Tensor unread_generator = out.new_empty({2}, at::kUInt64);
  const auto [query, key, value] = at::_flash_attention_backward(
      sequences.tokens(grad_out), sequences.tokens(in.query), sequences.tokens(in.key),
      sequences.tokens(in.value), sequences.tokens(out), sequences.flash_sums(log_sum_exp),
      sequences.borders(), sequences.borders(), sequences.longest(), sequences.longest(), /*dropout_p=*/0,
      /*is_causal=*/true, unread_generator, unread_generator, attention.scale,
      reach_of(attention, sequences));
  sequences.tokens(grads.query).copy_(query);
  sequences.tokens(grads.key).copy_(key);
  sequences.tokens(grads.value).copy_(value);

  if (sequences.has_loners()) {
    const QueryKeyValue own = sequences.loners_of(grads);
    reference::attend_backward(sequences.loners_of(in), {.scale = attention.scale}, sequences.loners_of(out),
                               sequences.loners_of(log_sum_exp.mT()).mT(), sequences.loners_of(grad_out),
                               own);
    sequences.put_loners(own.query, grads.query);
    sequences.put_loners(own.key, grads.key);
    sequences.put_loners(own.value, grads.value);
  }
}

}  // namespace fullbore::kernels::cuda
