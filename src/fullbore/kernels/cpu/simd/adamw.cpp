#include "fullbore/kernels/cpu/simd/adamw.h"

#include "fullbore/kernels/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fullbore/kernels/cpu/simd/adamw.cpp"
#include <hwy/foreach_target.h>

#include "fullbore/kernels/cpu/simd/masters-inl.h"
#include "fullbore/kernels/cpu/simd/moments-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {
namespace {

// The start of the tile to prefetch. The hardware's own prefetching falls behind these loops.
HWY_INLINE int64_t ahead_of(int64_t tile, TileRange tiles) {
  return std::min(tile + 4, tiles.end - 1) * kTile;
}

// Folds the tile in halves, which is the same order of additions at every vector width.
HWY_INLINE float sum_of_squares(const float* tile) {
  std::array<Floats, kTile / kLanes> vectors;
  for (size_t i = 0; i < vectors.size(); ++i) vectors[i] = load(tile + i * kLanes) * load(tile + i * kLanes);
  for (size_t half = vectors.size() / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) vectors[i] = vectors[i] + vectors[i + half];
  }
  std::array<float, kLanes> lanes;
  store(vectors[0], lanes.data());
  for (size_t half = kLanes / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

HWY_INLINE int64_t count_zeros(const float* tile) {
  Ints zeros = hn::Zero(kI32);
  for (int64_t i = 0; i < kTile; i += kLanes) {
    zeros = zeros - hn::BitCast(kI32, hn::VecFromMask(kF32, load(tile + i) == splat(0)));
  }
  return hn::GetLane(hn::SumOfLanes(kI32, zeros));
}

template <class Masters, class First, class Second>
struct Planes {
  using Weight = typename Masters::Weight;
  Masters masters;
  First firsts;
  Second seconds;
};

template <class Body>
HWY_INLINE void with_planes(const RawState& state, const Body& body) {
  with_masters(state, [&]<class Masters>(Masters masters) HWY_ATTR {
    with_moments(state, [&]<class First, class Second>(First firsts, Second seconds)
                            HWY_ATTR { body(Planes<Masters, First, Second>{masters, firsts, seconds}); });
  });
}

// A tile is stepped in stages, first its moments and then its masters. One loop for both would be a chain
// through a root and a division, too long for the CPU to overlap with the next vector's.
struct NextMoments {
  Tile first;
  Tile second;
  Tile root;  // Of the second.
};

template <class P>
HWY_INLINE void advance_moments(const float* gradient, const AdamWCoefficients& c, const P& planes,
                                int64_t start, int64_t ahead, NextMoments& next) {
  for (int64_t i = 0; i < kTile; i += kLanes) {
    hwy::Prefetch(gradient + ahead + i);
    planes.firsts.prefetch(ahead + i);
    const Floats g = load(gradient + start + i) * splat(c.gradient_scale);
    const Floats first = planes.firsts.get(start + i) * splat(c.beta1) + g * splat(c.gain1);
    const Floats second = planes.seconds.magnitude(start + i) * splat(c.beta2) + g * g * splat(c.gain2);
    const auto faded = second < splat(kSmallestSecond);
    next.first.put(hn::IfThenZeroElse(hn::Or(faded, hn::Abs(first) < splat(kSmallestFirst)), first), i);
    next.second.put(hn::IfThenZeroElse(faded, second), i);
    next.root.put(hn::Sqrt(second), i);
  }
}

template <class P>
HWY_INLINE Floats next_master(const AdamWCoefficients& c, const P& planes, const NextMoments& next,
                              int64_t start, int64_t i) {
  const Floats change = next.first.get(i) / (next.root.get(i) + splat(c.eps)) * splat(c.step_size);
  return planes.masters.get(start + i, planes.seconds.sign(start + i)) * splat(c.decay) - change;
}

template <class P>
HWY_NOINLINE void update_planes(const float* gradient, const AdamWStep& step, P planes, TileRange tiles) {
  const AdamWCoefficients c = coefficients_of(step);
  const Dither dither(step);
  NextMoments next;
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const int64_t start = tile * kTile;
    const int64_t ahead = ahead_of(tile, tiles);
    advance_moments(gradient, c, planes, start, ahead, next);
    for (int64_t i = 0; i < kTile; i += kLanes) {
      planes.masters.prefetch(ahead + i);
      planes.seconds.prefetch(ahead + i);
      const Words ties = planes.masters.put(next_master(c, planes, next, start, i), start + i);
      next.second.put(with_sign(next.second.get(i), ties), i);
    }
    planes.firsts.put_tile(next.first, start, dither);
    planes.seconds.put_tile(next.second, start, dither);
  }
}

template <class P>
HWY_NOINLINE void preview_planes(const float* gradient, const AdamWStep& step, P planes, Array weights,
                                 TileRange tiles) {
  const AdamWCoefficients c = coefficients_of(step);
  NextMoments next;
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const int64_t start = tile * kTile;
    advance_moments(gradient, c, planes, start, ahead_of(tile, tiles), next);
    for (int64_t i = 0; i < kTile; i += kLanes) {
      store(next_master(c, planes, next, start, i), weights.as<typename P::Weight>() + start + i);
    }
  }
}

int64_t measure(const float* gradient, TileRange tiles, std::span<int64_t, exact_sum::kBins> bins) {
  int64_t zeros = 0;
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    for (int64_t i = 0; i < kTile; i += kLanes) hwy::Prefetch(gradient + ahead_of(tile, tiles) + i);
    exact_sum::add(bins, sum_of_squares(gradient + tile * kTile));
    zeros += count_zeros(gradient + tile * kTile);
  }
  return zeros;
}

void update(const float* gradient, const AdamWStep& step, const RawState& state, TileRange tiles) {
  with_planes(state, [&](auto planes) HWY_ATTR { update_planes(gradient, step, planes, tiles); });
}

void preview(const float* gradient, const AdamWStep& step, const RawState& state, Array weights,
             TileRange tiles) {
  with_planes(state, [&](auto planes) HWY_ATTR { preview_planes(gradient, step, planes, weights, tiles); });
}

void store_master(const float* master, const RawState& state, TileRange tiles) {
  with_planes(state, [&](auto planes) HWY_ATTR {
    for (int64_t i = tiles.begin * kTile; i < tiles.end * kTile; i += kLanes) {
      const Words ties = planes.masters.put(load(master + i), i);
      if (state.remainders != nullptr) planes.seconds.put_sign(ties, i);
    }
  });
}

void load_master(const RawState& state, float* master, TileRange tiles) {
  with_planes(state, [&](auto planes) HWY_ATTR {
    for (int64_t i = tiles.begin * kTile; i < tiles.end * kTile; i += kLanes) {
      store(planes.masters.get(i, planes.seconds.sign(i)), master + i);
    }
  });
}

}  // namespace
}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fullbore::kernels::cpu {

HWY_EXPORT(measure);
HWY_EXPORT(update);
HWY_EXPORT(preview);
HWY_EXPORT(store_master);
HWY_EXPORT(load_master);

int64_t measure_tiles(const float* gradient, TileRange tiles, std::span<int64_t, exact_sum::kBins> bins) {
  return HWY_DYNAMIC_DISPATCH(measure)(gradient, tiles, bins);
}

void update_tiles(const float* gradient, const AdamWStep& step, const RawState& state, TileRange tiles) {
  HWY_DYNAMIC_DISPATCH(update)(gradient, step, state, tiles);
}

void preview_tiles(const float* gradient, const AdamWStep& step, const RawState& state, Array weights,
                   TileRange tiles) {
  HWY_DYNAMIC_DISPATCH(preview)(gradient, step, state, weights, tiles);
}

void store_master_tiles(const float* master, const RawState& state, TileRange tiles) {
  HWY_DYNAMIC_DISPATCH(store_master)(master, state, tiles);
}

void load_master_tiles(const RawState& state, float* master, TileRange tiles) {
  HWY_DYNAMIC_DISPATCH(load_master)(state, master, tiles);
}

}  // namespace fullbore::kernels::cpu
#endif
