#pragma once

#include <cstdint>
#include <string_view>

#include "fullbore/nn/pass.h"

// The differentiable functions without parameters. kernels.h gives their shapes.
namespace fullbore::nn {

// activation(x) * up (or none).
Tensor activate(const Pass& pass, kernels::Activation activation, const Tensor& x, const Tensor& up = {});

Tensor rotate(const Pass& pass, const Tensor& x, const Tensor& cos, const Tensor& sin);

// The masks of this block and microbatch. `site` tells apart the places where one block drops.
kernels::Dropout dropout_at(const Pass& pass, std::string_view site, float probability);

// dropout(x) + residual (or none).
Tensor dropout(const Pass& pass, const Tensor& x, const kernels::Dropout& dropout,
               const Tensor& residual = {});

Tensor add(const Pass& pass, const Tensor& x, const Tensor& y);

Tensor attend(const Pass& pass, const kernels::QueryKeyValue& in, const kernels::Attention& attention);

}  // namespace fullbore::nn
