// The dropout mask that dropout_hash.h defines.
#if defined(FULLBORE_SIMD_MASK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULLBORE_SIMD_MASK_INL_H
#undef FULLBORE_SIMD_MASK_INL_H
#else
#define FULLBORE_SIMD_MASK_INL_H
#endif

#include "fullbore/kernels/cpu/simd/vector-inl.h"
#include "fullbore/kernels/dropout_hash.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {

// A fact that all lanes share, and one that counts up along them.
HWY_INLINE Words same(int64_t fact) { return word(static_cast<uint32_t>(fact)); }
HWY_INLINE Words counting_from(int64_t fact) { return same(fact) + hn::Iota(kU32, 0); }

// The hashes of a vector of elements, after some of their facts.
class Mask {
 public:
  explicit Mask(const DropoutHash& definition) : hash_(word(definition.seed)), definition_(definition) {}

  HWY_INLINE Words tag(Words fact) const { return mix(fact + word(definition_.salt)); }
  HWY_INLINE Mask with(Words fact) const { return with_tag(tag(fact)); }

  HWY_INLINE Mask with_tag(Words tag) const {
    Mask next = *this;
    next.hash_ = mix(hash_ ^ tag);
    return next;
  }

  HWY_INLINE Floats factors() const {
    const auto dropped = hn::BitCast(kI32, hn::ShiftRight<8>(hash_)) < hn::Set(kI32, definition_.threshold);
    return hn::IfThenZeroElse(hn::RebindMask(kF32, dropped), splat(definition_.gain));
  }

 private:
  static HWY_INLINE Words mix(Words x) {
    x = (x ^ hn::ShiftRight<16>(x)) * word(DropoutHash::kFirstFactor);
    x = (x ^ hn::ShiftRight<15>(x)) * word(DropoutHash::kSecondFactor);
    return x ^ hn::ShiftRight<15>(x);
  }

  Words hash_;
  DropoutHash definition_;
};

}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
