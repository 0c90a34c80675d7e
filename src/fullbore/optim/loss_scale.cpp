#include "fullbore/optim/loss_scale.h"

#include <algorithm>

namespace fullbore {

void LossScale::record(bool overflowed) {
  if (!dynamic_) return;
  auto& [value, overflows, clean_steps] = state_;
  if (overflowed) {
    clean_steps = 0;
    if (++overflows >= options_.hysteresis) value = std::max(1.0, value / 2);
  } else if (++clean_steps == options_.growth_interval) {
    clean_steps = 0;
    overflows = 0;
    value *= 2;
  }
}

}  // namespace fullbore
