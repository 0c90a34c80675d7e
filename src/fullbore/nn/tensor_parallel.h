#pragma once

#include "fullbore/nn/pass.h"
#include "fullbore/params/extent.h"

// Tensor parallelism. Between enter() and leave() lies a *parallel region*: every tensor rank sees all the
// tokens there, and works with its own slice of the weights. Outside it lies the residual stream. Every rank
// has all of that too, or under sequence parallelism only its *own tokens*: an equal run of the microbatch's
// flattened tokens, as [1, run, H], the last run padded with rows that get no gradient.
//
// With one tensor rank, all of this does nothing.
namespace fullbore::nn {

// Of so many, padding included.
Extent own_tokens(const Pass& pass, int64_t tokens);

// From the residual stream to [B, S, H]. The backward sums the ranks' gradients, in place.
Tensor enter(const Pass& pass, const Tensor& x);

// Sums the ranks' terms[B, S, H], in place, and adds them to the residual stream (or none).
Tensor leave(const Pass& pass, const Tensor& terms, const Tensor& residual = {});

// Saves rows[tokens, H] that all tensor ranks have alike. Under sequence parallelism each keeps only its own.
Operand save_shared(const Pass& pass, const Tensor& rows);

// The same for a gradient that a backward is about to queue. Where W follows at once it stays whole.
Operand save_shared_gradient(const Pass& pass, const Tensor& rows);

}  // namespace fullbore::nn
