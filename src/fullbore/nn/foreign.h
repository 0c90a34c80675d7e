#pragma once

#include <cstdint>
#include <vector>

#include "fullbore/nn/pass.h"

// For a block of *foreign* code: ordinary ATen operations, which know nothing of parameter handles, saved
// tensors or the weight-gradient queue.
namespace fullbore::nn {

// The weight as an ordinary tensor, for one forward. The gradient that reaches it waits in the queue.
Tensor stand_in(const Pass& pass, Parameter& parameter);

// What a foreign operation keeps for its backward, in any layout. It holds on to no weights, and may be
// offloaded like all else that a pass saves.
class Kept {
 public:
  // `parameters` are the block's.
  Kept(const Pass& pass, const std::vector<Parameter*>& parameters, const Tensor& tensor);

  Tensor get() const;

 private:
  Tensor plain_;                       // One that is not worth it, or has no strides. Any other is a view of
  const Parameter* weight_ = nullptr;  // these weights, or else
  Saved memory_;                       // of this.
  at::DimVector sizes_;
  at::DimVector strides_;
  int64_t offset_ = 0;
};

// x[rows, in] weight[in, out] + bias (or none), with a split backward like that of linear().
Tensor transposed_linear(const Pass& pass, const Tensor& x, Parameter& weight, Parameter* bias);

// What the last block returns, for a term of the step's loss. That is a scalar in fp32. Outside
// training, the forward reports it.
Tensor loss_term(const Pass& pass, const Tensor& term);

}  // namespace fullbore::nn
