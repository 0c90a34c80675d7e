#pragma once

#include <cstdint>

#include "fullbore/nn/pass.h"

namespace fullbore::nn {

// The output projection and the cross-entropy, as one layer.
//
// To defer W is to keep the logits' gradient, which for a large vocabulary outweighs many layers. So past
// `logits_limit` the head works *in chunks*: F only keeps its input, and I forms all three products for a few
// tokens at a time.
struct Head {
  Parameter* weight = nullptr;  // [vocabulary, H]
  int64_t logits_limit = 0;     // In bytes.

  bool works_in_chunks(int64_t tokens) const;
};

// A scalar without a value. Its backward reports the loss of each token of x[..., H] against targets[...],
// and starts from the step's gradient scale.
Tensor head_loss(const Pass& pass, const Tensor& x, const Tensor& targets, const Head& head);

}  // namespace fullbore::nn
