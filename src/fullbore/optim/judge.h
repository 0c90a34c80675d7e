#pragma once

#include <algorithm>
#include <bitset>
#include <cstdint>
#include <optional>

#include "fullbore/optim/loss_scale.h"

namespace fullbore {

// What becomes of a step's gradient.
struct Verdict {
  bool skip = false;
  float gradient_scale = 0;  // Unscales and clips.

  bool operator==(const Verdict&) const = default;
};

// Decides on clipping, skipping and the loss scale. It sees only figures of the whole step, which are the
// same on every rank, so all ranks decide alike.
class Judge {
 public:
  // This many steps in a row that no smaller loss scale can save end the run.
  static constexpr int kMaxHopelessSteps = 10;

  // A `clip` of 0 is off.
  Judge(double clip, LossScale loss_scale) : clip_(clip), loss_scale_(loss_scale) {}

  double loss_scale() const { return loss_scale_.value(); }
  int64_t skipped_steps() const { return skipped_steps_; }

  // Whether the latest steps were skipped for more than too large a loss scale.
  bool is_failing() const { return hopeless_steps_ > 0; }

  // The verdict on a step that is finite and needs no clipping.
  Verdict expected() const { return {.gradient_scale = static_cast<float>(1 / loss_scale())}; }

  // Whether most of the latest verdicts were the expected one.
  bool is_predictable() const { return 2 * as_expected_.count() > std::min(verdicts_, as_expected_.size()); }

  // From the unscaled figures. Throws a RunError when the run is hopeless.
  Verdict decide(double loss, double grad_norm);
  // For a step without a single target, which says nothing about the loss scale.
  Verdict pass_over();

  // What a resumed run needs to decide as an unbroken one would.
  struct State {
    std::optional<LossScale::State> loss_scale;
    int64_t skipped_steps = 0;
    int hopeless_steps = 0;
  };
  State state() const { return {loss_scale_.state(), skipped_steps_, hopeless_steps_}; }
  void restore(const State& state);

 private:
  void remember(bool as_expected);

  double clip_;
  LossScale loss_scale_;
  int64_t skipped_steps_ = 0;
  int hopeless_steps_ = 0;
  size_t verdicts_ = 0;
  std::bitset<8> as_expected_;  // The latest verdict is bit 0.
};

}  // namespace fullbore
