#pragma once

#include <cstdint>

namespace fullbore {

// The ranks of a job as a grid: `dp` *replicas* of a pipeline of `pp` *pipeline ranks*, each of which is `tp`
// *tensor ranks*. Those that exchange the most are neighbours: first the tensor ranks, then the replicas.
struct Layout {
  int pp = 1;
  int dp = 1;
  int tp = 1;
  bool sp = false;  // The tensor ranks also share out the tokens of the residual stream.
  int ep = 1;       // So many neighbouring replicas, the *expert ranks*, share out a layer's experts.

  int64_t ranks() const { return int64_t{pp} * dp * tp; }
};

// One rank of a layout.
struct Position {
  Layout layout;
  int rank = 0;

  int pipeline_rank() const { return rank / layout.tp / layout.dp; }
  int replica() const { return rank / layout.tp % layout.dp; }
  int tensor_rank() const { return rank % layout.tp; }
  int expert_rank() const { return replica() % layout.ep; }
};

}  // namespace fullbore
