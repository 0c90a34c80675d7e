#pragma once

#include "fullbore/engine/planner/hardware.h"
#include "fullbore/engine/planner/workload.h"

namespace fullbore::planner {

// Turns loads into the seconds that they take on one rank. Its arguments must outlive it.
class Pace {
 public:
  Pace(const Hardware& hardware, const Setup& setup, const Workload& workload);

  // With the collectives, gathers, reductions and swaps that come with every microbatch.
  schedule::PassFigures passes(const Load& load) const;
  // Of an edge between pipeline ranks.
  double latency() const;
  // What a step takes beyond its passes on a rank with this load: the sums of gradients, the update, and the
  // gathers of the new weights.
  double ending(const Load& load) const;
  // The sum of a tied gradient over two pipeline ranks.
  double tie() const;

 private:
  // So many gathers or scattered sums, of `bytes` in all, among ranks that lie `stride` apart.
  double collectives(double count, double bytes, int members, int stride) const;
  // One of the load's parameters among their owners, and one within their shard groups.
  double among_owners(const Load& load, double element_bytes) const;
  double within_shard_group(const Load& load) const;
  double on_tier(bool offloads, double bytes) const { return offloads ? bytes / tier_bandwidth_ : 0; }
  // Of a computation and a transfer that run at once.
  double together(double computation, double transfer) const;

  const Hardware& hardware_;
  const Setup& setup_;
  const Workload& workload_;
  const Layout& layout_;
  int ranks_on_a_host_;
  double flops_;
  double memory_bandwidth_;
  double tier_bandwidth_;
};

}  // namespace fullbore::planner
