#pragma once

#include <cstdint>

#include "fullbore/kernels/activation.h"
#include "fullbore/kernels/cpu/simd/array.h"
#include "fullbore/kernels/dropout_hash.h"

// The calls of kernels.h, with their tensors unwrapped and checked. run() shares a job among the threads, on
// the best instruction set that the CPU has.
namespace fullbore::kernels::cpu {

// One of its strides is 1.
struct Matrix {
  Array data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride = 1;

  // All that lies below and to the right of an element.
  Matrix from(int64_t row, int64_t column) const {
    return {data + (row * row_stride + column * column_stride), rows - row, columns - column, row_stride,
            column_stride};
  }

  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

struct MatmulJob {
  Matrix a, b;
  Array bias, addend, out;
};

struct NormJob {
  int64_t rows, width;
  bool centered;
  float eps;
  Array x, weight, bias, out;
};

struct NormBackwardJob {
  NormJob forward;
  Array grad_out, grad_residual, grad_x;
  float *grad_weight, *grad_bias;
};

struct ActivateJob {
  Activation activation;
  int64_t count;
  Array x, up, out;
};

struct ActivateBackwardJob {
  ActivateJob forward;
  Array grad_out, grad_x, grad_up;
};

struct RotateJob {
  int64_t samples, length, heads, head_size;
  const float *cos, *sin;
  bool inverse;
  Array x, out;
};

struct DropoutJob {
  int64_t rows, width;
  DropoutHash hash;
  int64_t first_sample, first_token, length;
  Array x, residual, out;
};

struct AttendJob {
  int64_t samples, length, heads, kv_heads, head_size;
  int64_t window;            // At least 1.
  const int64_t* positions;  // Or none. Along a row, they rise by at most 1.
  float scale;
  DropoutHash hash;
  int64_t first_sample, first_head;
  Array query, key, value, out;
  float* log_sum_exp;
};

struct AttendBackwardJob {
  AttendJob forward;
  Array grad_out, grad_query, grad_key, grad_value;
};

struct CrossEntropyJob {
  int64_t rows, width;
  const float* logits;
  const int64_t* targets;  // A negative one is ignored.
  float grad_scale;
  float* losses;
  Array grad_logits;
};

struct LogSumExpJob {
  int64_t rows, width;
  const float* logits;
  float* out;
};

struct SoftmaxGradientJob {
  int64_t rows, width;
  const float *logits, *log_sum_exp;
  const int64_t* targets;  // A negative one is ignored.
  int64_t first_class;
  float grad_scale;
  Array grad_logits;
};

struct RowSumJob {
  int64_t rows, width;
  Array x;
  float* sum;
};

struct AddRowsJob {
  int64_t count, width;
  Array x;
  const int64_t* rows;
  float* table;
};

// `count` weighted sums of `terms` rows each.
struct Mixture {
  int64_t count, terms, width;
  const int64_t* rows;
  const float* weights;  // Or none.

  float weight(int64_t term) const { return weights == nullptr ? 1 : weights[term]; }
};

struct MixRowsJob {
  Mixture mixture;
  Array x, addend, out;
};

struct MixRowsBackwardJob {
  Mixture mixture;
  Array x, grad_out, grad_x;
  float* grad_weights;
};

void run(const MatmulJob& job);
void run(const NormJob& job);
void run(const NormBackwardJob& job);
void run(const ActivateJob& job);
void run(const ActivateBackwardJob& job);
void run(const RotateJob& job);
void run(const DropoutJob& job);
void run(const AttendJob& job);
void run(const AttendBackwardJob& job);
void run(const CrossEntropyJob& job);
void run(const LogSumExpJob& job);
void run(const SoftmaxGradientJob& job);
void run(const RowSumJob& job);
void run(const AddRowsJob& job);
void run(const MixRowsJob& job);
void run(const MixRowsBackwardJob& job);

// The grain of parallel_for over items of `size` elements that each take a few instructions.
constexpr int64_t grain_for(int64_t size) { return 1 + 16384 / (size + 1); }

}  // namespace fullbore::kernels::cpu
