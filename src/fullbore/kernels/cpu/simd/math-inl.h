// The functions that the kernels need, to within a few units in the last place. A NaN gives a NaN.
#if defined(FULLBORE_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULLBORE_SIMD_MATH_INL_H
#undef FULLBORE_SIMD_MATH_INL_H
#else
#define FULLBORE_SIMD_MATH_INL_H
#endif

#include <numbers>

#include "fullbore/kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {

// The highest power's coefficient comes first.
template <class... Lower>
HWY_INLINE Floats polynomial(Floats x, float highest, Lower... lower) {
  Floats sum = splat(highest);
  ((sum = hn::MulAdd(sum, x, splat(lower))), ...);
  return sum;
}

// e^x for x below 88. What would be subnormal is zero.
HWY_INLINE Floats exponential(Floats x) {
  // e^x = 2^n e^r, with |r| <= ln(2) / 2. This sum rounds n, and leaves 2^n's exponent field in the low bits.
  const Floats shift = splat(0x1.8p23F + 127);
  const Floats shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), shift);
  const Floats n = shifted - shift;
  // ln(2) in two parts, of which the first has an exact product with n.
  constexpr float kHigh = 45426.0F / 65536;
  constexpr auto kLow = static_cast<float>(std::numbers::ln2 - kHigh);
  const Floats r = hn::NegMulAdd(n, splat(kLow), hn::NegMulAdd(n, splat(kHigh), x));
  // A minimax fit, with a relative error of 3e-9.
  const Floats e_r =
      polynomial(r, 0.00138146174F, 0.00836871937F, 0.041668389F, 0.166665211F, 0.49999994F, 1.0F, 1.0F);
  return hn::IfThenZeroElse(x < splat(-87), e_r * from_bits(hn::ShiftLeft<23>(bits_of(shifted))));
}

// A function's value and derivative. The compiler drops whichever is not used.
struct Tangent {
  Floats value;
  Floats slope;
};

HWY_INLINE Tangent sigmoid(Floats x) {
  const Floats small = exponential(hn::Neg(hn::Abs(x)));
  const Floats upper = splat(1) / (splat(1) + small);
  const Floats lower = small * upper;
  return {hn::IfThenElse(x < splat(0), lower, upper), lower * upper};
}

// The standard normal distribution function.
HWY_INLINE Tangent normal_distribution(Floats x) {
  const Floats bell = exponential(x * x * splat(-0.5F));
  const Floats t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.3125F), splat(1));
  // A minimax fit of tail / bell, with a relative error of 8e-8.
  const Floats tail = bell * t *
                      polynomial(t, -0.00816406962F, 0.0737703964F, -0.212348163F, 0.224246383F,
                                 -0.0596632175F, 0.127577469F, 0.104362719F, 0.125593364F, 0.124625154F);
  return {hn::IfThenElse(x < splat(0), tail, splat(1) - tail), bell * splat(0.39894228F)};
}

}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
