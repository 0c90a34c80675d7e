#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "fullbore/comm/mesh.h"
#include "fullbore/params/extent.h"
#include "fullbore/params/unit.h"

namespace fullbore {

struct Sharding {
  int zero = 0;
  int shard_group = 0;           // With stage 3. 0 is all replicas.
  bool each_microbatch = false;  // Its gradient is reduced at once. Otherwise a step's is, once.
  bool in_order = false;         // Gradients are added in the order of the replicas, on any transport.
};

// The replicas that have the same units. Each *owns* one *shard* of every unit: the sum of that shard's
// gradient is formed there. The stages of ZeRO differ only in what else a replica keeps:
//
//   stage   optimizer state   gradient   *working* weights
//   0       all               all        all
//   1       its shard         all        all
//   2       its shard         its shard  all
//   3       its shard         its shard  the shards of one owner in each *shard group*
//
// So gathering weights takes two steps: across the shard groups after an update, and within this one before a
// use. Below stage 3, each replica is a shard group of its own.
class Owners {
 public:
  // Collective. Each run of `group_size` of the replicas is a shard group.
  Owners(const std::string& name, const std::vector<int>& replicas, int group_size, const Sharding& sharding,
         Mesh& mesh);

  int count() const { return all_.size(); }
  Extent shard(const Unit& unit) const { return unit.extent().part(all_.rank(), count()); }
  Extent state(const Unit& unit) const { return sharding_.zero == 0 ? unit.extent() : shard(unit); }
  Extent gradient(const Unit& unit) const;
  Extent working(const Unit& unit) const { return unit.extent().part(within_.rank(), within_.size()); }

  // For the stream of gathers.
  const Group& across() const { return across_; }
  const Group& within() const { return within_; }

  // For the stream of reductions. Sums all replicas' full-size `terms`, which it spoils, and puts this
  // rank's shard of that in `sum`, or `adds` it there. `sum` may be that shard of the terms.
  void reduce(const at::Tensor& terms, const at::Tensor& sum, bool adds) const;
  // Adds to `sum` all replicas' `terms` for the rows of the slot that reach into this rank's shard.
  void reduce_rows(const Runtime& runtime, const Unit& unit, const Slot& slot, const RowGradient& terms,
                   RowGradient& sum) const;
  // Fills in the other shards of the gradient, where this rank has state for them.
  void share_gradient(const at::Tensor& gradient) const;

 private:
  Sharding sharding_;
  Group all_;               // In the order of the shards.
  std::vector<int> order_;  // The replicas' ranks in it.
  Group across_;
  Group within_;
};

}  // namespace fullbore
