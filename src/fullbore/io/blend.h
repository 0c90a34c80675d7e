#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fullbore {

// Deals an endless order of positions out to sources, in proportion to their weights. The sources are the
// leaves of a balanced tree. Of the first n positions that reach a node, its left side gets n times its
// share, rounded, so no position depends on a count of those before it. With k sources, each is within
// log2(k), rounded up, of its exact number in any run of positions.
class Blend {
 public:
  struct Draw {
    int64_t source;
    int64_t index;  // How many earlier positions went to that source.
  };

  // Only the weights' ratios matter.
  explicit Blend(std::span<const double> weights);

  Draw at(int64_t position) const;

  // The left side's share at each node, in units of 2^-32. Equal ratios give equal shares.
  const std::vector<int64_t>& shares() const { return shares_; }

 private:
  void divide(std::span<const double> weights, size_t first, size_t end);

  std::vector<int64_t> shares_;  // Element i is of the node that divides source i from source i + 1.
};

}  // namespace fullbore
