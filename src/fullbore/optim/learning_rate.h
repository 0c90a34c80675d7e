#pragma once

#include <cstdint>

namespace fullbore {

enum class Decay : uint8_t { Constant, Cosine, Linear, WarmupStableDecay };

// Rises in a line to `peak` at the last step of the warm-up, then decays so as to reach zero just after the
// last step. No step is wasted on a rate of zero.
struct LearningRate {
  double peak = 0;
  Decay decay = Decay::Cosine;
  int64_t warmup_steps = 0;
  int64_t steps = 1;

  // Steps count from 1.
  double at(int64_t step) const;
};

}  // namespace fullbore
