#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "fullbore/comm/mesh.h"
#include "fullbore/memory/stream.h"
#include "fullbore/params/held_unit.h"
#include "fullbore/params/runtime.h"

namespace fullbore {

// The parameters that a block uses, and the pipeline rank that runs it.
struct BlockParameters {
  ParameterUses uses;
  int pipeline_rank;
};

// This rank's units, by the blocks that use them.
//
// A parameter that several blocks use is *tied*. Each pipeline rank that runs one of those blocks holds a
// *copy*. The copies sum their gradients and then take the same update, so they stay identical.
class ParameterStore {
 public:
  // Collective. `blocks` is the whole model.
  ParameterStore(const std::vector<BlockParameters>& blocks, const Sharding& sharding, const Runtime& runtime,
                 Mesh& mesh);

  std::deque<HeldUnit>& units() { return units_; }

  // What a program's actions do to a block's units. All replicas make the same calls. Only the two that bind
  // wait for anything, and reduce() if too many reductions are under way.
  void gather(int block);
  void bind_weights(int block);
  void release(int block);
  void fetch_gradient(int block);
  void bind_gradient(int block);
  void unbind_gradient(int block);
  void reduce(int block, bool last);
  void park_gradient(int block);

  // Releases whatever is gathered.
  void release_all();
  // Waits for all sums. Every rank then has the step's gradient for the elements that it has state for.
  void finish_gradients();

  // Visits the trainable units in turn, with the next one's gradient on its way to the device.
  void for_each_gradient(const std::function<void(HeldUnit&, ShardedGradient&)>& visit);
  // Adds the primary pieces, so that all ranks together count each logical element once.
  void measure_gradients(const kernels::GradientTally& tally);

  // All the time that it has waited for weights and for sums.
  double seconds_waited() const { return seconds_waited_; }

 private:
  struct Kind;
  struct Use {
    HeldUnit* held;
    bool looks_up;
  };

  void add_unit(const Kind& kind, const std::vector<Parameter*>& parameters,
                const std::vector<BlockParameters>& blocks, Mesh& mesh);
  template <class Visit>
  void for_gradients_of(int block, const Visit& visit);

  const Runtime& runtime_;
  Owners owners_;
  std::optional<Owners> expert_owners_;
  std::map<int, Group> sharers_;  // By their number.
  std::deque<HeldUnit> units_;
  std::vector<std::vector<Use>> uses_;             // By block.
  std::map<const HeldUnit*, int> users_;           // The blocks on this rank.
  std::map<const HeldUnit*, int> finished_users_;  // In this step.
  std::deque<Event> in_flight_;
  double seconds_waited_ = 0;
  Stream gathers_;
  Stream reductions_;
};

}  // namespace fullbore
