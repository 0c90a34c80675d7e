#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "fullbore/comm/group.h"
#include "fullbore/memory/tier.h"
#include "fullbore/params/owners.h"
#include "fullbore/params/runtime.h"
#include "fullbore/params/unit.h"

namespace fullbore {

// The other ranks of a replica that have a unit.
struct Copies {
  Group tensor;    // Those that compute other terms of its gradient.
  Group pipeline;  // Those whose blocks it is tied to.
};

// The fp32 gradient of a unit on one replica. W passes write a full-size *accumulator*, which lives from the
// first of them to its reduction. Reductions add up in the *sum*, which lives until the update.
//
// Nothing takes a mean. Each term was divided by the tokens of the whole step before it was formed, so no
// partial sum grows with the number of replicas.
class ShardedGradient {
 public:
  ShardedGradient(const Unit& unit, const Owners& owners, Copies copies, const Runtime& runtime,
                  Stream& reductions);

  // Lends the accumulator to the parameters, for one pass.
  void bind();
  void unbind() const { unit_.bind_gradient({}); }

  // These only start the work. The event says when the accumulator's memory is free again, if it is to be.
  std::optional<Event> reduce();
  void reduce_rows();
  // After the step's last reduction: adds the look-ups' rows, and sums over the copies.
  void complete();

  // Of whichever buffer lasts from one microbatch to the next.
  void swap_in();
  void swap_out();

  // Waits until it is complete.
  void wait();
  // From then on: some of the elements that this rank has state for.
  at::Tensor at(const Extent& elements);
  // Ends a reading of the sum. One that was offloaded is so again.
  void put_back() { sum_.put_back(); }
  void clear() { sum_ = {}; }

 private:
  const Unit& unit_;
  const Owners& owners_;
  Copies copies_;
  const Runtime& runtime_;
  Stream& reductions_;
  Extent kept_;  // In the sum.
  Extent shard_;

  Swappable accumulator_;
  Swappable sum_;
  std::vector<RowGradient> row_sums_;  // By slot. Only the stream touches them.
  Event completed_;
  bool awaits_tie_ = false;
  // The other pipeline ranks may be most of a step behind, and no other work should queue behind that wait.
  std::unique_ptr<Stream> tie_;
};

}  // namespace fullbore
