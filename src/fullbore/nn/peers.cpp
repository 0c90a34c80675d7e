#include "fullbore/nn/peers.h"

namespace fullbore::nn {

Peers::Peers(const Runtime& runtime, Mesh& mesh)
    : tensor(mesh.connect_tensor("tensor ranks", progression(0, mesh.layout.tp))),
      sequence(mesh.layout.sp && mesh.layout.tp > 1),
      operands(sequence ? mesh.connect_tensor("operands", progression(0, mesh.layout.tp)) : Group(),
               runtime.device, runtime.max_delay, runtime.latency),
      experts(mesh.connect_replicas("expert ranks",
                                    progression(mesh.replica() - mesh.expert_rank(), mesh.layout.ep)),
              runtime.device, runtime.max_delay, runtime.latency) {}

}  // namespace fullbore::nn
