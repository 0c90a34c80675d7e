// The ways to store a master and its weight. put() returns *ties*, sign bits for the second moment to keep,
// and get() takes them back.
#if defined(FULLBORE_SIMD_MASTERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULLBORE_SIMD_MASTERS_INL_H
#undef FULLBORE_SIMD_MASTERS_INL_H
#else
#define FULLBORE_SIMD_MASTERS_INL_H
#endif

#include <hwy/cache_control.h>

#include "fullbore/kernels/cpu/simd/adamw.h"
#include "fullbore/kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {

// An fp32 weight is its own master.
struct OwnMaster {
  using Weight = float;
  float* weights;

  HWY_INLINE void prefetch(int64_t i) const { hwy::Prefetch(weights + i); }
  HWY_INLINE Floats get(int64_t i, Words /*ties*/) const { return load(weights + i); }
  HWY_INLINE Words put(Floats master, int64_t i) const {
    store(master, weights + i);
    return word(0);
  }
};

template <class T>
struct SeparateMaster {
  using Weight = T;
  T* weights;
  float* masters;

  HWY_INLINE void prefetch(int64_t i) const {
    hwy::Prefetch(weights + i);
    hwy::Prefetch(masters + i);
  }
  HWY_INLINE Floats get(int64_t i, Words /*ties*/) const { return load(masters + i); }
  HWY_INLINE Words put(Floats master, int64_t i) const {
    store(master, masters + i);
    store(master, weights + i);
    return word(0);
  }
};

// As integers, a master is its weight plus a remainder in [-0x8000, 0x8000]. An int16 cannot tell the two
// ends apart; the tie bit marks the upper one, where the weight was rounded towards zero.
struct SharedMaster {
  using Weight = Bf16;
  Bf16* weights;
  int16_t* remainders;

  static constexpr hn::Rebind<int16_t, hn::ScalableTag<float>> kI16{};

  HWY_INLINE void prefetch(int64_t i) const {
    hwy::Prefetch(weights + i);
    hwy::Prefetch(remainders + i);
  }

  HWY_INLINE Floats get(int64_t i, Words ties) const {
    const Words remainder = hn::BitCast(kU32, hn::PromoteTo(kI32, hn::LoadU(kI16, remainders + i)));
    return from_bits(bits_of(load(weights + i)) + remainder + hn::ShiftRight<15>(ties));
  }

  HWY_INLINE Words put(Floats master, int64_t i) const {
    // Rounding would carry some NaNs into the sign or cut them down to infinity, but not this one.
    const Words bits =
        hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(master)), word(0x7fc00000), bits_of(master));
    store_halves(round_off<16>(bits), &weights[i].bits);
    store_halves(bits & word(0xffff), reinterpret_cast<uint16_t*>(remainders + i));
    return hn::IfThenElseZero((bits & word(0x1ffff)) == word(0x8000), word(0x80000000));
  }
};

// Calls body(masters) with the plane of the state's masters.
template <class Body>
HWY_INLINE void with_masters(const RawState& state, const Body& body) {
  switch (state.weights.type) {
    case Type::Fp32:
      return body(OwnMaster{state.weights.as<float>()});
    case Type::Fp16:
      return body(SeparateMaster<Fp16>{state.weights.as<Fp16>(), state.master});
    case Type::Bf16:
      if (state.remainders != nullptr) return body(SharedMaster{state.weights.as<Bf16>(), state.remainders});
      return body(SeparateMaster<Bf16>{state.weights.as<Bf16>(), state.master});
  }
}

}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
