#pragma once

#include "fullbore/comm/lane.h"
#include "fullbore/comm/mesh.h"
#include "fullbore/params/runtime.h"

namespace fullbore::nn {

// The other ranks that a layer computes with.
struct Peers {
  // Collective.
  Peers(const Runtime& runtime, Mesh& mesh);

  Group tensor;   // For the computing thread.
  bool sequence;  // Whether each tensor rank has only its own tokens of the residual stream.
  Lane operands;  // Of the tensor ranks, to gather what W passes need.
  Lane experts;   // Of the expert ranks.
};

}  // namespace fullbore::nn
