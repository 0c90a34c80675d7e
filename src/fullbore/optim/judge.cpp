#include "fullbore/optim/judge.h"

#include <algorithm>
#include <cmath>

#include "fullbore/base/error.h"

namespace fullbore {

Verdict Judge::decide(double loss, double grad_norm) {
  if (std::isfinite(loss) && std::isfinite(grad_norm)) {
    constexpr double kNormEps = 1e-6;  // As in torch.nn.utils.clip_grad_norm_.
    const double clipping = clip_ > 0 ? std::min(1.0, clip_ / (grad_norm + kNormEps)) : 1.0;
    const Verdict verdict{.gradient_scale = static_cast<float>(clipping / loss_scale())};
    remember(verdict == expected());
    hopeless_steps_ = 0;
    loss_scale_.record(/*overflowed=*/false);
    return verdict;
  }

  // The loss is computed before it is scaled.
  const bool hopeless = !std::isfinite(loss) || !loss_scale_.can_back_off();
  if (hopeless && ++hopeless_steps_ == kMaxHopelessSteps) {
    throw RunError(cat("The ", std::isfinite(loss) ? "gradient" : "loss", " was infinite or NaN in ",
                       kMaxHopelessSteps,
                       " steps in a row, which were skipped. Lower --lr, check the model's ",
                       "weights, or use bf16 or fp32 if this run is in fp16."));
  }
  if (!hopeless) loss_scale_.record(/*overflowed=*/true);
  return pass_over();
}

Verdict Judge::pass_over() {
  ++skipped_steps_;
  remember(/*as_expected=*/false);
  return {.skip = true};
}

void Judge::restore(const State& state) {
  loss_scale_.restore(state.loss_scale);
  skipped_steps_ = state.skipped_steps;
  hopeless_steps_ = state.hopeless_steps;
}

void Judge::remember(bool as_expected) {
  ++verdicts_;
  as_expected_ <<= 1;
  as_expected_[0] = as_expected;
}

}  // namespace fullbore
