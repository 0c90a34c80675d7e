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

// Where a tile's sums go: to = sums + first + second, in that order. An addend without data is left out.
struct Destination {
  Rows to;
  Rows first{};
  Rows second{};

  static Destination adding_to(Rows tile) { return {tile, tile}; }

  Destination below(int64_t row) const {
    const auto part = [row](Rows rows) { return rows.data != nullptr ? rows.from(row, 0) : rows; };
    return {part(to), part(first), part(second)};
  }
};

// A *packed* panel has no gaps between its rows, which spares the loop some address arithmetic.
template <int kRows, bool kPacked = false>
HWY_NOINLINE void multiply_rows(const Strip& strip, Rows panel, int64_t depth, const Destination& tile,
                                Lookahead& lookahead) {
  constexpr int64_t kDepthPerFetch = 16;
  Floats sums[kRows][kPanelVectors];  // std::array would drop a vector's attributes.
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
    right += kPacked ? kPanelColumns : panel.stride;
  };
  for (; depth >= kDepthPerFetch; depth -= kDepthPerFetch) {
    lookahead.fetch_line();
    HWY_UNROLL(2)  // Any further, and GCC spills a sum.
    for (int64_t i = 0; i < kDepthPerFetch; ++i) step();
  }
  for (; depth > 0; --depth) step();

  const auto add = [&](const Rows addend) HWY_ATTR {
    if (addend.data == nullptr) return;
    for_each_sum([&](int row, int vector)
                     HWY_ATTR { sums[row][vector] += load(addend[row] + vector * kLanes); });
  };
  add(tile.first);
  add(tile.second);
  const Rows to = tile.to;
  for_each_sum([&](int row, int vector) HWY_ATTR { store(sums[row][vector], to[row] + vector * kLanes); });
}

// tile[rows, kPanelColumns] from strip[rows, depth] panel[depth, kPanelColumns], for up to kStripRows
// rows. Each sum runs in the order of depth, whatever the shape of its tile.
HWY_INLINE void multiply_tile(const Strip& strip, int64_t rows, Rows panel, int64_t depth,
                              const Destination& tile, Lookahead& lookahead) {
  if (rows == kStripRows && panel.stride == kPanelColumns) {
    return multiply_rows<kStripRows, /*kPacked=*/true>(strip, panel, depth, tile, lookahead);
  }
  if (rows == kStripRows) return multiply_rows<kStripRows>(strip, panel, depth, tile, lookahead);
  if ((rows & 4) != 0) multiply_rows<4>(strip, panel, depth, tile, lookahead);
  if ((rows & 2) != 0) multiply_rows<2>(strip, panel, depth, tile, lookahead);
  if ((rows & 1) != 0) {
    multiply_rows<1>(strip.from(rows - 1, 0), panel, depth, tile.below(rows - 1), lookahead);
  }
}

}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
