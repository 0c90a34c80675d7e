#pragma once

#include "fullbore/kernels/optimizer_kernels.h"

// Between a stored moment and plain fp32, outside a step. Tensors are flat and hold whole tiles, and
// `squarings` is kFirstSquarings or kSecondSquarings.
namespace fullbore::kernels {

Tensor decode_moment(const Moment& moment, int squarings);

// Rounds to nearest, where a step would dither.
Moment encode_moment(const Tensor& values, int squarings, at::ScalarType type);

}  // namespace fullbore::kernels
