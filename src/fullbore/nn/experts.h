#pragma once

#include <vector>

#include "fullbore/nn/pass.h"
#include "fullbore/nn/router.h"

namespace fullbore::nn {

// A gated MLP without biases. The tensor ranks divide its width.
struct Expert {
  Parameter* gate = nullptr;  // [width, H]
  Parameter* up = nullptr;    // [width, H]
  Parameter* down = nullptr;  // [H, width]
};

// A mixture of experts that drops no token.
struct Mixture {
  Router router;
  std::vector<Expert> experts;  // All of them. A rank runs those that experts_of() gives it.
  kernels::Activation activation = kernels::Activation::Silu;
};

// residual + the weighted sum of each token's experts on x, both from the residual stream. The mixture
// outlives the graph.
Tensor mix_experts(const Pass& pass, const Tensor& x, const Mixture& mixture, const Tensor& residual);

}  // namespace fullbore::nn
