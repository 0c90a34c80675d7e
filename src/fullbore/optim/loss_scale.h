#pragma once

#include <cstdint>
#include <optional>

namespace fullbore {

struct LossScaleOptions {
  double initial = 65536;
  // Overflows since the scale last grew, from which on each one halves it. A single bad batch should not.
  int hysteresis = 2;
  // Steps in a row without an overflow, after which the scale doubles.
  int64_t growth_interval = 1000;
};

// The factor on the loss that keeps fp16 gradients clear of zero and of infinity.
class LossScale {
 public:
  struct State {
    double value = 1;
    int64_t overflows = 0;
    int64_t clean_steps = 0;
  };

  // Fixed at 1, for types with the range of fp32.
  LossScale() = default;
  explicit LossScale(const LossScaleOptions& options)
      : options_(options), dynamic_(true), state_{.value = options.initial} {}

  double value() const { return state_.value; }
  bool can_back_off() const { return value() > 1; }

  void record(bool overflowed);

  // None for a fixed scale, which also takes none.
  std::optional<State> state() const { return dynamic_ ? std::optional(state_) : std::nullopt; }
  void restore(const std::optional<State>& state) {
    if (dynamic_ && state) state_ = *state;
  }

 private:
  LossScaleOptions options_;
  bool dynamic_ = false;
  State state_;
};

}  // namespace fullbore
