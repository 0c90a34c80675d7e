#pragma once

#include <cstdint>

#include "fullbore/base/random.h"

namespace fullbore::schedule {

// Chance for the searches. Every rank runs them and must get the same answer, which the distributions of
// <random> do not promise across standard libraries.
class Dice {
 public:
  explicit Dice(uint64_t seed = 0) : key_(seed) {}

  // In [0, count).
  int below(int64_t count) { return static_cast<int>(next() % count); }
  // In [0, 1).
  double fraction() { return static_cast<double>(next() >> 11) * 0x1p-53; }
  double between(double low, double high) { return low + (high - low) * fraction(); }

 private:
  uint64_t next() { return key_.with(throws_++).bits(); }

  RandomKey key_;
  uint64_t throws_ = 0;
};

}  // namespace fullbore::schedule
