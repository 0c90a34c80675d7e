#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "fullbore/kernels/cpu/simd/jobs.h"
#include "fullbore/kernels/cpu/simd/scratch.h"

namespace fullbore::kernels::cpu {

// Walks over the cache lines of a block of a matrix, and asks for one at a time. Asking for many at once
// would take up the buffers through which the running product's own operands arrive.
class Prefetcher {
 public:
  Prefetcher() = default;

  // Over the first rows and columns of the matrix.
  Prefetcher(const Matrix& matrix, int64_t rows, int64_t columns) {
    const bool by_rows = matrix.column_stride == 1;
    const int64_t size = size_of(matrix.data.type);
    run_ = matrix.data.as<char>();
    run_bytes_ = (by_rows ? columns : rows) * size;
    stride_ = (by_rows ? matrix.row_stride : matrix.column_stride) * size;
    runs_left_ = by_rows ? rows : columns;
  }

  bool done() const { return runs_left_ <= 0; }

  void fetch_line() {
    if (offset_ < run_bytes_) {
      __builtin_prefetch(run_ + offset_);
      offset_ += kLineBytes;
      return;
    }
    // A run that does not start on a line's border reaches into one more.
    __builtin_prefetch(run_ + run_bytes_ - 1);
    offset_ = 0;
    run_ += stride_;
    --runs_left_;
  }

 private:
  const char* run_ = nullptr;
  int64_t offset_ = 0;
  int64_t run_bytes_ = 0;
  int64_t stride_ = 0;
  int64_t runs_left_ = 0;
};

// The blocks that will be needed soon. A running product fetches them in the order of their ranks.
class Lookahead {
 public:
  static constexpr int kRanks = 4;

  void expect(int rank, const Prefetcher& block) {
    blocks_[rank] = block;
    first_ = std::min(first_, rank);
  }

  void fetch_line() {
    if (first_ == kRanks) return;
    if (blocks_[first_].done()) {
      ++first_;
    } else {
      blocks_[first_].fetch_line();
    }
  }

 private:
  std::array<Prefetcher, kRanks> blocks_;
  int first_ = kRanks;
};

}  // namespace fullbore::kernels::cpu
