#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "fullbore/comm/mesh.h"
#include "fullbore/memory/stream.h"
#include "fullbore/params/runtime.h"
#include "fullbore/params/unit.h"

namespace fullbore {

// The parameters that a block uses, and the pipeline rank that runs it.
struct BlockParameters {
  std::vector<Parameter*> parameters;
  int pipeline_rank;
};

// This rank's units, and the sums that complete their gradients.
//
// A parameter that several blocks use is *tied*. Each pipeline rank that runs one of those blocks holds a
// *copy*. The copies sum their gradients and then take the same update, so they stay identical.
class ParameterStore {
 public:
  // Collective. `blocks` is the whole model.
  ParameterStore(const std::vector<BlockParameters>& blocks, const Runtime& runtime, Mesh& mesh);

  std::vector<Unit*> units();
  // The first of the pipeline ranks that hold the parameter.
  int home_of(const Parameter& parameter) const { return homes_.at(&parameter); }
  // What the look-ups of tied embeddings hold beside the units' buffers.
  int64_t tied_row_bytes() const;

  // Starts to sum the block's gradient over the replicas, beside whatever the rank computes next.
  void reduce(int block);
  // Sums the tied gradients and waits for all sums. Every copy and replica then has the step's whole
  // gradient.
  void finish_gradients();

  // Adds this rank's share of the gradient, such that all ranks together count each logical element once.
  void measure_gradients(const kernels::GradientTally& tally) const;

 private:
  struct Held {
    Unit unit;
    std::vector<int> blocks;
    Group copies;

    bool tied() const { return blocks.size() > 1; }
  };

  void sum_over_replicas(const Unit& unit);

  const Runtime& runtime_;
  std::deque<Held> held_;
  std::unordered_map<const Parameter*, int> homes_;
  Group replicas_;
  Stream reductions_;
  Event last_reduction_;
};

}  // namespace fullbore
