// out[M, N] = a[M, K] b[K, N]. Each thread takes a rectangle of the output, and goes through it in *steps*. A
// step packs a block of a, which stays in the L2 cache. Then it packs b one panel at a time, into L1, and
// passes all the block's strips over that panel, while it prefetches whatever is packed next. So b, which is
// usually a weight and cold, goes from memory to the registers without a stop.
//
// Only the cuts in K decide the order of a sum, and they depend on K alone.

#include "fullbore/kernels/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fullbore/kernels/cpu/simd/matmul.cpp"
#include <hwy/foreach_target.h>

#include <limits>
#include <optional>
#include <type_traits>

#include "fullbore/kernels/cpu/parallel.h"
#include "fullbore/kernels/cpu/simd/pack-inl.h"
#include "fullbore/kernels/cpu/simd/range.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMaxRows = 43 * kStripRows;
constexpr int64_t kMaxDepth = 640;
// A block that is no deeper than this has room for twice the rows, over which b is packed half as often.
constexpr int64_t kShallowDepth = 256;
// The columns whose partial sums are kept from one step to the next.
constexpr int64_t kMaxColumns = 1024;

constexpr int64_t kTileFloats = kStripRows * kPanelColumns;

struct Shape {
  int64_t rows;
  int64_t columns;
};

struct Step {
  Range rows;
  Range depth;
  Range columns;
};

// A block of a, as strips. They keep the orientation of the source, which spares a transposition.
class PackedStrips {
 public:
  static int64_t size_for(int64_t rows, int64_t depth) {
    return std::max(rows * row_stride(depth), Panels<kStripRows>::size_for(depth, rows));
  }

  PackedStrips(const Matrix& source, int64_t rows, int64_t depth, float* buffer)
      : by_rows_(source.column_stride == 1), rows_{buffer, row_stride(depth)}, columns_(buffer, depth) {
    if (by_rows_) {
      widen_rows(source, rows, depth, rows_);
    } else {
      pack_by_rows(source.transposed(), rows, columns_);
    }
  }

  Strip first() const { return by_rows_ ? rows_.strip() : columns_.at(0).transposed(); }
  int64_t spacing() const { return by_rows_ ? kStripRows * rows_.stride : columns_.spacing; }

 private:
  // An odd number of lines, which keeps a strip's rows in different cache sets.
  static int64_t row_stride(int64_t depth) { return (ceil_div(depth, kLineFloats) | 1) * kLineFloats; }

  bool by_rows_;
  Rows rows_;
  Panels<kStripRows> columns_;
};

template <class T>
HWY_INLINE void prefetch_tile(const T* tile, int64_t stride, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row, tile += stride) {
    for (int64_t i = 0; i < kPanelColumns; i += kLineBytes / sizeof(T)) __builtin_prefetch(tile + i);
    __builtin_prefetch(tile + kPanelColumns - 1);
  }
}

// One thread's part of a product, whose output has elements of type T.
template <class T>
class Rectangle {
 public:
  Rectangle(const MatmulJob& job, Range rows, Range columns)
      : job_(job),
        rows_(rows),
        depth_{0, job.a.columns},
        columns_(columns),
        step_rows_(rows.piece_size(depth_.size() <= kShallowDepth ? 2 * kMaxRows : kMaxRows, kStripRows)),
        step_depth_(depth_.piece_size(kMaxDepth, kLineFloats)),
        one_pass_(depth_.size() <= step_depth_),
        step_columns_(columns.piece_size(one_pass_ ? columns.size() : kMaxColumns, kPanelColumns)) {
    const auto [a, b, sums] = scratch(PackedStrips::size_for(step_rows_, step_depth_),
                                      Panels<kPanelColumns>::spacing_for(step_depth_),
                                      one_pass_ ? kTileFloats : step_rows_ * step_columns_);
    packed_a_ = a;
    packed_b_ = b;
    sums_ = sums;
  }

  void multiply() {
    for (std::optional<Step> step = step_at(rows_.begin, 0, columns_.begin); step;) {
      const std::optional<Step> next = after(*step);
      take(*step, next);
      step = next;
    }
  }

 private:
  Step step_at(int64_t row, int64_t depth, int64_t column) const {
    return {rows_.piece(row, step_rows_), depth_.piece(depth, step_depth_),
            columns_.piece(column, step_columns_)};
  }

  std::optional<Step> after(const Step& step) const {
    if (step.depth.end < depth_.end) return step_at(step.rows.begin, step.depth.end, step.columns.begin);
    if (step.rows.end < rows_.end) return step_at(step.rows.end, 0, step.columns.begin);
    if (step.columns.end < columns_.end) return step_at(rows_.begin, 0, step.columns.end);
    return std::nullopt;
  }

  Matrix a_of(const Step& step) const { return job_.a.from(step.rows.begin, step.depth.begin); }

  Prefetcher panel_of(const Step& step, int64_t column) const {
    return {job_.b.from(step.depth.begin, column), step.depth.size(),
            step.columns.piece(column, kPanelColumns).size()};
  }

  void take(const Step& step, const std::optional<Step>& next) {
    const PackedStrips strips(a_of(step), step.rows.size(), step.depth.size(), packed_a_);
    if (next) lookahead_.expect(1, {a_of(*next), next->rows.size(), next->depth.size()});

    for (int64_t column = step.columns.begin; column < step.columns.end; column += kPanelColumns) {
      const Range columns = step.columns.piece(column, kPanelColumns);
      pack_panels(job_.b.from(step.depth.begin, column), columns.size(), {packed_b_, step.depth.size()});
      if (columns.end < step.columns.end) {
        lookahead_.expect(0, panel_of(step, columns.end));
      } else if (next) {
        lookahead_.expect(0, panel_of(*next, next->columns.begin));
      }
      multiply_panel(step, strips, columns);
    }
  }

  void multiply_panel(const Step& step, const PackedStrips& strips, Range columns) {
    if (job_.bias)
      widen_rows({job_.bias + columns.begin, 1, columns.size(), 0}, 1, kPanelColumns, {bias_.data()});
    float* sums = one_pass_ ? sums_ : sums_ + (columns.begin - step.columns.begin) * step_rows_;
    Strip strip = strips.first();
    for (int64_t row = step.rows.begin; row < step.rows.end; row += kStripRows) {
      const int64_t rows = step.rows.piece(row, kStripRows).size();
      const int64_t corner = row * job_.b.columns + columns.begin;
      // The first call is compiled for its constant shape.
      if (HWY_LIKELY(rows == kStripRows && columns.size() == kPanelColumns)) {
        advance_tile(step, strip, sums, {kStripRows, kPanelColumns}, corner);
      } else {
        advance_tile(step, strip, sums, {rows, columns.size()}, corner);
      }
      strip.data += strips.spacing();
      if (!one_pass_) sums += kTileFloats;
    }
  }

  HWY_INLINE void advance_tile(const Step& step, const Strip& strip, float* sums, Shape shape,
                               int64_t corner) {
    const bool finishes = step.depth.end == depth_.end;
    for (int64_t i = 0; !one_pass_ && i < kTileFloats; i += kLineFloats) __builtin_prefetch(sums + i);
    if (finishes) {
      prefetch_tile(job_.out.as<T>() + corner, job_.b.columns, shape.rows);
      if (job_.addend && job_.addend.data != job_.out.data) {
        prefetch_tile(job_.addend.as<T>() + corner, job_.b.columns, shape.rows);
      }
    }
    const Rows partial{sums, kPanelColumns};
    Destination tile{.to = partial, .first = step.depth.begin == 0 ? Rows{} : partial};
    // Most tiles in fp32 can go from the registers to the output.
    const bool direct = std::is_same_v<T, float> && finishes && !job_.bias && shape.columns == kPanelColumns;
    if (direct) {
      tile.to = {job_.out.as<float>() + corner, job_.b.columns};
      if (job_.addend) tile.second = {job_.addend.as<float>() + corner, job_.b.columns};
    }
    multiply_tile(strip, shape.rows, {packed_b_, kPanelColumns}, step.depth.size(), tile, lookahead_);
    if (finishes && !direct) finish(partial, shape, corner);
  }

  // The epilogue of one tile.
  HWY_INLINE void finish(Rows sums, Shape shape, int64_t corner) const {
    const int64_t stride = job_.b.columns;
    const float* bias = job_.bias ? bias_.data() : nullptr;
    const T* addend = job_.addend ? job_.addend.as<T>() + corner : nullptr;
    T* out = job_.out.as<T>() + corner;
    for_each_vector(shape.columns, [=](int64_t i, auto lanes) HWY_ATTR {
      for (int64_t row = 0; row < shape.rows; ++row) {
        Floats sum = load(sums[row] + i);
        if (bias != nullptr) sum = sum + load(bias + i);
        if (addend != nullptr) sum = sum + load(addend + row * stride + i, lanes);
        store(sum, out + row * stride + i, lanes);
      }
    });
  }

  const MatmulJob& job_;
  Range rows_, depth_, columns_;
  int64_t step_rows_, step_depth_;
  bool one_pass_;
  int64_t step_columns_;
  float* packed_a_;
  float* packed_b_;
  float* sums_;  // Tile after tile, in the order of their use. One pass needs only one.
  std::array<float, kPanelColumns> bias_{};
  Lookahead lookahead_;
};

// The rectangle, one a thread, that is done soonest.
Shape share_of(const MatmulJob& job) {
  constexpr int64_t kLeastProductsPerThread = 1 << 17;
  constexpr int64_t kProductsPerPackedElement = 8;
  const int64_t products = job.a.rows * job.a.columns * job.b.columns;
  const int64_t threads = std::clamp<int64_t>(products / kLeastProductsPerThread, 1, thread_count());

  Shape best{};
  int64_t least_cost = std::numeric_limits<int64_t>::max();
  for (int64_t down = 1; down <= threads; ++down) {
    const Shape shape{round_up(ceil_div(job.a.rows, down), kStripRows),
                      round_up(ceil_div(job.b.columns, threads / down), kPanelColumns)};
    const int64_t cost =
        shape.rows * shape.columns + kProductsPerPackedElement * (shape.rows + shape.columns);
    if (cost < least_cost) std::tie(best, least_cost) = std::pair(shape, cost);
  }
  return best;
}

void matmul(const MatmulJob& job) {
  const Range rows{0, job.a.rows};
  const Range columns{0, job.b.columns};
  if (rows.empty() || columns.empty()) return;

  const Shape share = share_of(job);
  const int64_t across = ceil_div(columns.size(), share.columns);
  parallel_for(ceil_div(rows.size(), share.rows) * across, 1, [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(job.out.type, [&]<class T>(T) HWY_ATTR {
      for (int64_t i = begin; i < end; ++i) {
        Rectangle<T>(job, rows.piece(i / across * share.rows, share.rows),
                     columns.piece(i % across * share.columns, share.columns))
            .multiply();
      }
    });
  });
}

}  // namespace
}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fullbore::kernels::cpu {

HWY_EXPORT(matmul);

void run(const MatmulJob& job) { HWY_DYNAMIC_DISPATCH(matmul)(job); }

}  // namespace fullbore::kernels::cpu
#endif
