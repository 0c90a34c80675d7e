// out[M, N] = a[M, K] b[K, N]. Each thread takes a rectangle of the output, and goes through it in *steps*. A
// step packs a block of b that fits the L2 cache, and passes all the strips of a block of a over it, while it
// prefetches what will be packed next. Only the cuts in K decide the order of a sum, and they depend on K
// alone.

#include "fullbore/kernels/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fullbore/kernels/cpu/simd/matmul.cpp"
#include <hwy/foreach_target.h>

#include <limits>
#include <vector>

#include "fullbore/kernels/cpu/parallel.h"
#include "fullbore/kernels/cpu/simd/pack-inl.h"
#include "fullbore/kernels/cpu/simd/range.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMaxDepth = 512;
constexpr int64_t kPackedBFloats = 48 * 1024L;
// The rows and columns of a *region*, the part of the output whose sums are under way at once.
constexpr int64_t kMaxRegion = 1024;
// a is packed so many rows at a time, just before they are needed.
constexpr int64_t kGroupRows = 8 * kStripRows;

struct Step {
  Range rows;
  Range depth;
  Range columns;
  int64_t region_column;
  bool packs_a;  // Otherwise the step before has packed the same block.
};

// A block of a, as strips. They keep the orientation of the source, which spares a transposition.
class PackedStrips {
 public:
  static int64_t size_for(int64_t rows, int64_t depth) {
    return std::max(rows * row_stride(depth), Panels<kStripRows>::size_for(depth, rows));
  }

  PackedStrips(const Matrix& source, int64_t depth, float* buffer)
      : source_(source), rows_{buffer, row_stride(depth)}, columns_(buffer, depth) {}

  void pack(Range rows) const {
    const Matrix group = source_.from(rows.begin, 0);
    if (source_.column_stride == 1)
      return widen_rows(group, rows.size(), columns_.depth, rows_.from(rows.begin, 0));
    pack_by_rows(group.transposed(), rows.size(),
                 Panels<kStripRows>(columns_.at(rows.begin).data, columns_.depth));
  }

  Strip at(int64_t row) const {
    return source_.column_stride == 1 ? rows_.from(row, 0).strip() : columns_.at(row).transposed();
  }

 private:
  static int64_t row_stride(int64_t depth) { return round_up(depth, kLineFloats) + kLineFloats; }

  Matrix source_;
  Rows rows_;
  Panels<kStripRows> columns_;
};

HWY_INLINE void prefetch_tile(Array tile, int64_t stride, int64_t rows) {
  const int64_t bytes = kPanelColumns * size_of(tile.type);
  for (int64_t row = 0; row < rows; ++row) {
    const char* first = (tile + row * stride).as<char>();
    for (int64_t i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(first + i);
    __builtin_prefetch(first + bytes - 1);
  }
}

// One thread's part of a product.
class Rectangle {
 public:
  Rectangle(const MatmulJob& job, Range rows, Range columns)
      : job_(job),
        rows_(rows),
        columns_(columns),
        depth_{0, job.a.columns},
        step_rows_(rows.piece_size(kMaxRegion, kStripRows)),
        step_depth_(depth_.piece_size(kMaxDepth, kLineFloats)),
        one_pass_(depth_.size() <= step_depth_),
        // Without partial sums to keep, a region can be as wide as it likes.
        region_columns_(columns.piece_size(one_pass_ ? columns.size() : kMaxRegion, kPanelColumns)),
        step_columns_(Range{0, region_columns_}.piece_size(std::min(kPackedBFloats / step_depth_, kMaxRegion),
                                                           kPanelColumns)),
        sums_in_output_(job.out.type == Type::Fp32 && !job.bias && columns.size() % kPanelColumns == 0 &&
                        (!job.addend || (job.addend.data == job.out.data && one_pass_))) {
    sums_.stride = (one_pass_ ? step_columns_ : region_columns_) + kLineFloats;
    const auto [a, b, sums] =
        scratch(PackedStrips::size_for(step_rows_, step_depth_),
                Panels<kPanelColumns>::size_for(step_depth_, step_columns_),
                (one_pass_ || sums_in_output_ ? kStripRows : step_rows_) * sums_.stride);
    packed_a_ = a;
    packed_b_ = b;
    sums_.data = sums;
  }

  void multiply() {
    thread_local std::vector<Step> steps;
    plan(steps);
    for (size_t i = 0; i < steps.size(); ++i) take(steps[i], i + 1 < steps.size() ? &steps[i + 1] : nullptr);
  }

 private:
  void plan(std::vector<Step>& steps) const {
    steps.clear();
    for (int64_t m = rows_.begin; m < rows_.end; m += step_rows_) {
      for (int64_t first = columns_.begin; first < columns_.end; first += region_columns_) {
        const Range region = columns_.piece(first, region_columns_);
        // An empty sum takes one pass too.
        for (int64_t k = 0; k == 0 || k < depth_.end; k += step_depth_) {
          for (int64_t n = first; n < region.end; n += step_columns_) {
            steps.push_back({rows_.piece(m, step_rows_), depth_.piece(k, step_depth_),
                             region.piece(n, step_columns_), first, n == first});
          }
        }
      }
    }
  }

  Matrix b_of(const Step& step) const { return job_.b.from(step.depth.begin, step.columns.begin); }

  Prefetcher group_of_a(const Step* step, int64_t row) const {
    if (step == nullptr || !step->packs_a) return {};
    const Range group = step->rows.piece(step->rows.begin + row, kGroupRows);
    return {job_.a.from(group.begin, step->depth.begin), group.size(), step->depth.size()};
  }

  void take(const Step& step, const Step* next) {
    const PackedStrips strips(job_.a.from(step.rows.begin, step.depth.begin), step.depth.size(), packed_a_);
    const Panels<kPanelColumns> panels(packed_b_, step.depth.size());
    pack_panels(b_of(step), step.columns.size(), panels);
    if (next != nullptr) lookahead_.later = {b_of(*next), next->depth.size(), next->columns.size()};

    const Range rows{0, step.rows.size()};
    for (int64_t row = 0; row < rows.end; row += kStripRows) {
      if (row % kGroupRows == 0) {
        const Range group = rows.piece(row, kGroupRows);
        if (step.packs_a) strips.pack(group);
        lookahead_.sooner = group.end < rows.end ? group_of_a(&step, group.end) : group_of_a(next, 0);
      }
      multiply_strip(step, step.rows.piece(step.rows.begin + row, kStripRows), strips.at(row), panels);
    }
  }

  Rows sums_of(const Step& step, int64_t row) const {
    if (sums_in_output_) return Rows{job_.out.as<float>(), job_.b.columns}.from(row, step.columns.begin);
    return one_pass_ ? sums_ : sums_.from(row - step.rows.begin, step.columns.begin - step.region_column);
  }

  void multiply_strip(const Step& step, Range rows, const Strip& strip, const Panels<kPanelColumns>& panels) {
    const Rows sums = sums_of(step, rows.begin);
    const Write write = step.depth.begin > 0 || (sums_in_output_ && job_.addend) ? Write::Add : Write::Assign;
    const bool finishes = !sums_in_output_ && step.depth.end == depth_.end;
    const int64_t width = job_.b.columns;
    const int64_t corner = rows.begin * width + step.columns.begin;

    for (int64_t column = 0; column < step.columns.size(); column += kPanelColumns) {
      const Rows tile = sums.from(0, column);
      if (sums_in_output_ || !one_pass_) prefetch_tile({tile.data}, tile.stride, rows.size());
      if (finishes) prefetch_tile(job_.out + (corner + column), width, rows.size());
      if (finishes && job_.addend && job_.addend.data != job_.out.data) {
        prefetch_tile(job_.addend + (corner + column), width, rows.size());
      }
      multiply_tile(strip, rows.size(), panels.at(column), panels.depth, write, tile, &lookahead_);
    }
    if (finishes) finish(sums, rows, step.columns);
  }

  // The epilogue.
  void finish(Rows sums, Range rows, Range columns) const {
    if (job_.bias) add_bias(sums, rows.size(), columns);
    with_type(job_.out.type, [&]<class T>(T) HWY_ATTR {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const float* sum = sums[row - rows.begin];
        const T* addend = (job_.addend + (row * job_.b.columns + columns.begin)).as<T>();
        T* out = (job_.out + (row * job_.b.columns + columns.begin)).as<T>();
        for_each_vector(columns.size(), [=](int64_t i, auto lanes) HWY_ATTR {
          store(addend == nullptr ? load(sum + i) : load(sum + i) + load(addend + i, lanes), out + i, lanes);
        });
      }
    });
  }

  void add_bias(Rows sums, int64_t rows, Range columns) const {
    with_type(job_.bias.type, [&]<class T>(T) HWY_ATTR {
      for_each_vector(columns.size(), [&](int64_t i, auto lanes) HWY_ATTR {
        const Floats bias = load(job_.bias.as<T>() + columns.begin + i, lanes);
        for (int64_t row = 0; row < rows; ++row) store(load(sums[row] + i) + bias, sums[row] + i);
      });
    });
  }

  const MatmulJob& job_;
  Range rows_, columns_, depth_;
  int64_t step_rows_, step_depth_;
  bool one_pass_;
  int64_t region_columns_, step_columns_;
  bool sums_in_output_;  // Tiles go straight to the output, and there is no epilogue.
  float* packed_a_;
  float* packed_b_;
  Rows sums_{};
  Lookahead lookahead_;
};

struct Shape {
  int64_t rows;
  int64_t columns;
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
    for (int64_t i = begin; i < end; ++i) {
      Rectangle(job, rows.piece(i / across * share.rows, share.rows),
                columns.piece(i % across * share.columns, share.columns))
          .multiply();
    }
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
