#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

// The numbers that define an AdamW step. Every back end takes them from here, so all round in the same
// places.
namespace fullbore::kernels {

// The elements that share a scale in 8-bit moments, and whose squares are one term of the norm's exact sum.
inline constexpr int64_t kTile = 128;

struct AdamWStep {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  int64_t number;        // From 1, for the bias correction.
  float gradient_scale;  // Unscales and clips.
};

// A step in fp32, with the bias corrections folded in. Each operation is rounded, and none is fused:
//   g      = gradient * gradient_scale
//   first  = first * beta1 + g * gain1
//   second = second * beta2 + (g * g) * gain2
//   master = master * decay - first / (sqrt(second) + eps) * step_size
// The master sees the moments before they are rounded for storage.
struct AdamWCoefficients {
  float gradient_scale;
  float beta1;
  float gain1;
  float beta2;
  float gain2;
  float eps;
  float decay;
  float step_size;
};

inline AdamWCoefficients coefficients_of(const AdamWStep& step) {
  const double correction1 = 1 - std::pow(step.beta1, step.number);
  const double root_correction2 = std::sqrt(1 - std::pow(step.beta2, step.number));
  return {
      .gradient_scale = step.gradient_scale,
      .beta1 = static_cast<float>(step.beta1),
      .gain1 = static_cast<float>(1 - step.beta1),
      .beta2 = static_cast<float>(step.beta2),
      .gain2 = static_cast<float>(1 - step.beta2),
      // Never zero, or an element with no history would get 0 / 0.
      .eps = std::max(static_cast<float>(step.eps * root_correction2), std::numeric_limits<float>::min()),
      .decay = static_cast<float>(1 - step.lr * step.weight_decay),
      .step_size = static_cast<float>(step.lr * root_correction2 / correction1),
  };
}

// A moment that decays below these becomes zero, or it would settle among the denormals, which many CPUs
// multiply slowly. A second moment that becomes zero takes its first moment with it.
inline constexpr float kSmallestFirst = 0x1p-60F;
inline constexpr float kSmallestSecond = kSmallestFirst * kSmallestFirst;

// An 8-bit moment is a sign and a *code* of seven bits. Its magnitude is (code * scale) squared once for a
// first moment and twice for a second. A second moment that is not zero has a code of at least 1.
// benchmarks/moment_codes.py compares this with other codes.
inline constexpr int kLargestCode = 127;
inline constexpr int kFirstSquarings = 1;
inline constexpr int kSecondSquarings = 2;

// Rounded to nearest, a narrow moment would never take a step of less than half its last place, and with
// beta2 = 0.999 most steps are that small. So 16 bits of *dither* are added below the last place, and the sum
// is cut off. An element's dither is the upper half of dither_phase(step) + kDitherStride * (index in its
// tile). It moves by the golden ratio from step to step, which spreads the roundings more evenly than chance
// would.
inline constexpr uint32_t kDitherStride = 0x6a09e667;  // The fraction of the root of 2.
constexpr uint32_t dither_phase(const AdamWStep& step) {
  return static_cast<uint32_t>(step.number) * 0x9e3779b9;
}

// An fp32 in [128, 256) has its whole part in the last seven bits of its upper half and its fraction in the
// lower half. With this added, a code is dithered just as a bf16 is.
inline constexpr float kCodeOffset = 128;

}  // namespace fullbore::kernels
