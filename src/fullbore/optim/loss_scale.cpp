#include "fullbore/optim/loss_scale.h"

#include <algorithm>

namespace fullbore {

void LossScale::record(bool overflowed) {
  if (!dynamic_) return;
  if (overflowed) {
    clean_steps_ = 0;
    if (++overflows_ >= options_.hysteresis) value_ = std::max(1.0, value_ / 2);
  } else if (++clean_steps_ == options_.growth_interval) {
    clean_steps_ = 0;
    overflows_ = 0;
    value_ *= 2;
  }
}

}  // namespace fullbore
