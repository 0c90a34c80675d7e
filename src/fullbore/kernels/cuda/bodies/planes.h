#pragma once

#include <bit>
#include <cfloat>
#include <cmath>

#include "fullbore/kernels/adamw_step.h"
#include "fullbore/kernels/cuda/chunks.h"

// The ways to store masters and moments, which optimizer_kernels.h and adamw_step.h define. A warp takes a
// tile, and each of its lanes a *quad* of neighbours, which is named by its number in the tensor.
namespace fullbore::kernels::cuda {

inline constexpr int kQuad = kTile / kWarp;
inline constexpr uint32_t kSignBit = 0x80000000;

template <class T>
using Quad = Pack<T, kQuad>;

template <class T, class Value>
FULLBORE_BODY Quad<T> quad_of(const Value& value) {
  Quad<T> quad;
  unrolled<kQuad>([&](int i) { quad.at[i] = static_cast<T>(value(i)); });
  return quad;
}

template <class T>
FULLBORE_BODY Quad<T> rounded(const Quad<float>& quad) {
  return quad_of<T>([&](int i) { return quad[i]; });
}

FULLBORE_BODY uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
FULLBORE_BODY float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }

// Masters. The signs of `seconds`, which have none of their own, keep what a shared master has no room for.

struct OwnMasters {
  using Weight = float;
  Quad<float>* weights;

  FULLBORE_BODY Quad<float> get(int64_t quad, const Quad<float>& /*seconds*/) const { return weights[quad]; }
  FULLBORE_BODY void put(int64_t quad, const Quad<float>& masters, Quad<float>& /*seconds*/) const {
    weights[quad] = masters;
  }
};

template <class T>
struct SeparateMasters {
  using Weight = T;
  Quad<T>* weights;
  Quad<float>* whole;

  FULLBORE_BODY Quad<float> get(int64_t quad, const Quad<float>& /*seconds*/) const { return whole[quad]; }
  FULLBORE_BODY void put(int64_t quad, const Quad<float>& masters, Quad<float>& /*seconds*/) const {
    whole[quad] = masters;
    weights[quad] = rounded<T>(masters);
  }
};

// As integers, a master is its weight plus a remainder in [-0x8000, 0x8000]. An int16 cannot tell the two
// ends apart; the tie bit marks the upper one.
struct SharedMasters {
  using Weight = Bf16;
  Quad<Bf16>* weights;
  Quad<int16_t>* remainders;

  FULLBORE_BODY Quad<float> get(int64_t quad, const Quad<float>& seconds) const {
    const Quad<Bf16> upper = weights[quad];
    const Quad<int16_t> lower = remainders[quad];
    return quad_of<float>([&](int i) {
      const uint32_t tie = bits_of(seconds[i]) >> 31;
      return from_bits(((upper.at[i].x + tie) << 16) + static_cast<uint32_t>(lower.at[i]));
    });
  }

  FULLBORE_BODY void put(int64_t quad, const Quad<float>& masters, Quad<float>& seconds) const {
    // A NaN has no remainder, which could carry it into the sign or cut it down to infinity.
    const auto bits = [&](int i) { return std::isnan(masters[i]) ? 0U : bits_of(masters[i]); };
    weights[quad] = rounded<Bf16>(masters);
    remainders[quad] = quad_of<int16_t>(bits);
    unrolled<kQuad>(
        [&](int i) { seconds.at[i] = copysignf(seconds[i], (bits(i) & 0x1ffff) == 0x8000 ? -1.0F : 1.0F); });
  }
};

// Moments. put() takes a tile, whose quads are next(lane).

struct Dither {
  uint32_t phase;

  FULLBORE_BODY uint32_t upper_half(float value, int lane, int i) const {
    const auto index = static_cast<uint32_t>(lane * kQuad + i);
    return (bits_of(value) + ((phase + kDitherStride * index) >> 16)) >> 16;
  }
};

struct Fp32Moments {
  Quad<float>* values;

  template <int kSquarings>
  FULLBORE_BODY Quad<float> get(int64_t quad) const {
    return values[quad];
  }

  template <int kSquarings, class Team, class Next>
  FULLBORE_BODY void put(const Team& team, Dither /*dither*/, const Next& next) const {
    team.each([&](int lane) { values[team.index() * kWarp + lane] = next(lane); });
  }
};

struct Bf16Moments {
  Quad<Bf16>* values;

  template <int kSquarings>
  FULLBORE_BODY Quad<float> get(int64_t quad) const {
    const Quad<Bf16> narrow = values[quad];
    return quad_of<float>([&](int i) { return narrow[i]; });
  }

  template <int kSquarings, class Team, class Next>
  FULLBORE_BODY void put(const Team& team, Dither dither, const Next& next) const {
    team.each([&](int lane) {
      values[team.index() * kWarp + lane] = quad_of<Bf16>([&](int i) {
        // The dither would carry a GPU's NaN, whose bits are all set, into the sign.
        const float value = next(lane)[i];
        const uint32_t bits = std::isnan(value) ? bits_of(value) >> 16 : dither.upper_half(value, lane, i);
        return Bf16(static_cast<uint16_t>(bits), Bf16::from_bits());
      });
    });
  }
};

struct CodedMoments {
  Quad<uint8_t>* bytes;
  float* scales;

  template <int kSquarings>
  FULLBORE_BODY Quad<float> get(int64_t quad) const {
    const Quad<uint8_t> own = bytes[quad];
    const float scale = scales[quad / kWarp];
    return quad_of<float>([&](int i) {
      float magnitude = static_cast<float>(own.at[i] & kLargestCode) * scale;
      unrolled<kSquarings>([&](int) { magnitude *= magnitude; });
      return own.at[i] > kLargestCode ? -magnitude : magnitude;
    });
  }

  template <int kSquarings, class Team, class Next>
  FULLBORE_BODY void put(const Team& team, Dither dither, const Next& next) const {
    const auto root_of = [](float magnitude) {
      unrolled<kSquarings>([&](int) { magnitude = sqrtf(magnitude); });
      return magnitude;
    };
    // Magnitudes are ordered as their bits are, with NaNs at the top.
    const auto larger = [](uint32_t a, uint32_t b) { return a > b ? a : b; };
    const uint32_t largest = team.reduce(0U, larger, [&](int lane) {
      uint32_t own = 0;
      unrolled<kQuad>([&](int i) { own = larger(own, bits_of(next(lane)[i]) & ~kSignBit); });
      return own;
    });
    const float scale = root_of(from_bits(largest)) * (1.0F / kLargestCode);
    const float inverse = 1 / fmaxf(scale, FLT_MIN);

    team.each([&](int lane) {
      if (lane == 0) scales[team.index()] = scale;
      bytes[team.index() * kWarp + lane] = quad_of<uint8_t>([&](int i) {
        const float value = next(lane)[i];
        const float least = kSquarings == kSecondSquarings && value != 0 ? 1 : 0;
        const float level = fmaxf(fminf(root_of(fabsf(value)) * inverse, kLargestCode), least);
        const uint32_t code = dither.upper_half(level + kCodeOffset, lane, i) & kLargestCode;
        return code | (bits_of(value) & kSignBit) >> 24;
      });
    });
  }
};

}  // namespace fullbore::kernels::cuda
