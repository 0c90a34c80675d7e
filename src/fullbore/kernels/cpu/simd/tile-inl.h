// The innermost loop of every product: a *tile* of the result stays in registers while a *strip* of rows of
// the left operand meets a *panel* of columns of the right one.
#if defined(FULLBORE_SIMD_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULLBORE_SIMD_TILE_INL_H
#undef FULLBORE_SIMD_TILE_INL_H
#else
#define FULLBORE_SIMD_TILE_INL_H
#endif

#include "fullbore/kernels/cpu/simd/prefetch.h"
#include "fullbore/kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {

// A tile takes three quarters of the registers, of which AVX-512 and 64-bit Arm have 32.
inline constexpr int kPanelVectors =
    HWY_TARGET == HWY_AVX3 || (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64) ? 4 : 2;
inline constexpr int64_t kPanelColumns = kPanelVectors * kLanes;
inline constexpr int64_t kStripRows = 6;

// Its elements are read one at a time, so it may lie either way round.
struct Strip {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;

  Strip from(int64_t row, int64_t depth) const {
    return {data + row * row_stride + depth * depth_stride, row_stride, depth_stride};
  }
};

// Rows of fp32: a panel, a tile, or a buffer that holds many.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
  Strip strip() const { return {data, stride, 1}; }
  Strip transposed() const { return {data, 1, stride}; }
};

enum class Write : uint8_t { Assign, Add };

template <int kRows>
HWY_NOINLINE void multiply_rows(const Strip& strip, Rows panel, int64_t depth, Write write, Rows tile,
                                Lookahead& lookahead) {
  constexpr int64_t kDepthPerFetch = 8;
  Floats sums[kRows]
             [kPanelVectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops a vector's attributes
  const auto for_each_sum = [](const auto& body) HWY_ATTR {
    HWY_UNROLL(24)
    for (int i = 0; i < kRows * kPanelVectors; ++i) body(i / kPanelVectors, i % kPanelVectors);
  };
  for_each_sum([&](int row, int vector) HWY_ATTR { sums[row][vector] = hn::Zero(kF32); });

  const float* left = strip.data;
  const float* right = panel.data;
  const auto step = [&]() HWY_ATTR {
    for_each_sum([&](int row, int vector) HWY_ATTR {
      sums[row][vector] =
          hn::MulAdd(splat(left[row * strip.row_stride]), load(right + vector * kLanes), sums[row][vector]);
    });
    left += strip.depth_stride;
    right += panel.stride;
  };
  for (; depth >= kDepthPerFetch; depth -= kDepthPerFetch) {
    lookahead.fetch_line();
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kDepthPerFetch; ++i) step();
  }
  for (; depth > 0; --depth) step();

  for_each_sum([&](int row, int vector) HWY_ATTR {
    float* to = tile[row] + vector * kLanes;
    store(write == Write::Add ? sums[row][vector] + load(to) : sums[row][vector], to);
  });
}

// tile[rows, kPanelColumns] = or += strip[rows, depth] panel[depth, kPanelColumns], for up to kStripRows
// rows. Each sum runs in the order of depth, whatever the shape of its tile.
HWY_INLINE void multiply_tile(const Strip& strip, int64_t rows, Rows panel, int64_t depth, Write write,
                              Rows tile, Lookahead& lookahead) {
  if (rows == kStripRows) return multiply_rows<kStripRows>(strip, panel, depth, write, tile, lookahead);
  if ((rows & 4) != 0) multiply_rows<4>(strip, panel, depth, write, tile, lookahead);
  if ((rows & 2) != 0) multiply_rows<2>(strip, panel, depth, write, tile, lookahead);
  if ((rows & 1) != 0) {
    multiply_rows<1>(strip.from(rows - 1, 0), panel, depth, write, tile.from(rows - 1, 0), lookahead);
  }
}

}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
