#pragma once

#include <cstdint>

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
  // Fixed at 1, for types with the range of fp32.
  LossScale() = default;
  explicit LossScale(const LossScaleOptions& options)
      : options_(options), dynamic_(true), value_(options.initial) {}

  double value() const { return value_; }
  bool can_back_off() const { return value_ > 1; }

  void record(bool overflowed);

 private:
  LossScaleOptions options_;
  bool dynamic_ = false;
  double value_ = 1;
  int64_t overflows_ = 0;
  int64_t clean_steps_ = 0;
};

}  // namespace fullbore
