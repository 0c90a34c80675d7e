#pragma once

#include "fullbore/nn/pass.h"

namespace fullbore::nn {

// For generating text: attend() over the keys and values in the pass's cache as well, which it adds to. After
// the first call, the input is one token. It has no backward.
Tensor attend_with_cache(const Pass& pass, const kernels::QueryKeyValue& in,
                         const kernels::Attention& attention);

}  // namespace fullbore::nn
