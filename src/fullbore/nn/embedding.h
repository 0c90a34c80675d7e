#pragma once

#include <cstdint>

#include "fullbore/nn/pass.h"

namespace fullbore::nn {

struct Embedding {
  Parameter* table = nullptr;  // [rows, H]
  int64_t padding_row = -1;    // Gets no gradient from look-ups.
};

// From ids[...], int64 on the host, to [..., H].
Tensor embed(const Pass& pass, const Tensor& ids, const Embedding& embedding);

}  // namespace fullbore::nn
