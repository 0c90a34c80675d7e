#include "fullbore/nn/cached_attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "fullbore/base/error.h"
#include "fullbore/nn/functions.h"

namespace fullbore::nn {

Tensor attend_with_cache(const Pass& pass, const kernels::QueryKeyValue& in,
                         const kernels::Attention& attention) {
  Tensors& cache = *pass.cache;
  if (cache.empty()) {
    cache = {in.key, in.value};
    return attend(pass, in, attention);
  }
  FULLBORE_ASSERT(in.query.size(1) == 1, "A cache is continued a token at a time, not ", in.query.size(1));

  // Each as [B, kv_heads, tokens, D], without the tokens that have left the window.
  const auto extend = [&](Tensor& past, const Tensor& latest) {
    past = at::cat({past, latest}, 1);
    if (attention.window > 0) past = past.slice(1, -attention.window);
    return past.transpose(1, 2).to(at::kFloat);
  };
  const Tensor keys = extend(cache[0], in.key);
  const Tensor values = extend(cache[1], in.value);
  const Tensor queries = in.query.squeeze(1).unflatten(1, {keys.size(1), -1}).to(at::kFloat);
  const Tensor weights = (queries.matmul(keys.mT()) * attention.scale).softmax(-1);
  return weights.matmul(values).reshape_as(in.query).to(in.query.scalar_type());
}

}  // namespace fullbore::nn
