#include "fullbore/optim/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace fullbore {

double LearningRate::at(int64_t step) const {
  if (step <= warmup_steps) return peak * static_cast<double>(step) / static_cast<double>(warmup_steps);

  constexpr double kFinalDecayShare = 0.2;
  const double progress =
      static_cast<double>(step - 1 - warmup_steps) / static_cast<double>(steps - warmup_steps);
  switch (decay) {
    case Decay::Cosine:
      return peak * (1 + std::cos(std::numbers::pi * progress)) / 2;
    case Decay::Linear:
      return peak * (1 - progress);
    case Decay::WarmupStableDecay:
      return peak * std::min(1.0, (1 - progress) / kFinalDecayShare);
    case Decay::Constant:
      break;
  }
  return peak;
}

}  // namespace fullbore
