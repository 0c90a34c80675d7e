#pragma once

#include <cstdint>

#include "fullbore/nn/pass.h"

namespace fullbore::nn {

struct Embedding {
  Parameter* table = nullptr;  // [rows, H]
  int64_t padding_row = -1;    // Gets no gradient from look-ups.
};

// Of ids on the host. A GPU's kernels cannot refuse one, and to a tensor rank it would look like another's.
void require_rows(const Tensor& ids, const Parameter& table);

// From ids[...], int64 on the host, to [..., H]. Of a table that is divided by rows, this is the
// rank's term: zeros where the row is another's.
Tensor embed(const Pass& pass, const Tensor& ids, const Embedding& embedding);

}  // namespace fullbore::nn
