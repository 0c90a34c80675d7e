#pragma once

#include <cstdint>

#include "fullbore/nn/pass.h"

namespace fullbore::nn {

// The output projection and the cross-entropy, as one layer.
//
// To defer W is to keep the logits' gradient, which for a large vocabulary outweighs many layers. So past
// `logits_limit` the head should work *in chunks*: F only keeps its input, and the backward forms all three
// products for a few tokens at a time. It does so in a block that says that it cannot defer.
struct Head {
  // A chunk streams the weight and its gradient through the cache, which fewer tokens would not pay for.
  static constexpr int64_t kLeastChunk = 256;

  Parameter* weight = nullptr;  // [vocabulary, H], divided among the tensor ranks by rows.
  int64_t logits_limit = 0;     // In bytes.

  bool works_in_chunks(int64_t tokens, int tensor_ranks) const;
};

// A scalar without a value. Its backward reports the loss of each token of the residual stream against
// targets[...], and starts from the step's gradient scale. Outside training, the forward reports them.
Tensor head_loss(const Pass& pass, const Tensor& stream, const Tensor& targets, const Head& head);

// For generating text on one rank: the logits[B, vocabulary] of the last token of x[B, S, H].
Tensor last_logits(const Pass& pass, const Tensor& x, const Head& head);

}  // namespace fullbore::nn
