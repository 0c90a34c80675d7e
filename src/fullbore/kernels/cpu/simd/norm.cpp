#include "fullbore/kernels/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fullbore/kernels/cpu/simd/norm.cpp"
#include <hwy/foreach_target.h>

#include <cmath>

#include "fullbore/kernels/cpu/parallel.h"
#include "fullbore/kernels/cpu/simd/jobs.h"
#include "fullbore/kernels/cpu/simd/range.h"
#include "fullbore/kernels/cpu/simd/scratch.h"
#include "fullbore/kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {
namespace {

// The gradients of weight and bias are summed within each *band* of so many rows, and then over the bands.
constexpr int64_t kBandRows = 32;

// The mean of term(index, lanes) along a row.
template <class Term>
HWY_INLINE float mean_of(int64_t width, const Term& term) {
  // Two sums take turns, so that an addition need not wait for the one before.
  Floats sum = splat(0);
  Floats other = splat(0);
  for_each_vector(width, [&](int64_t i, auto lanes) HWY_ATTR {
    const Floats next = other + pad(term(i, lanes), lanes, splat(0));
    other = sum;
    sum = next;
  });
  return sum_of(sum + other) / static_cast<float>(width);
}

template <class T>
class NormalizedRow {
 public:
  HWY_INLINE NormalizedRow(const NormJob& job, int64_t row) : x_(job.x.as<T>() + row * job.width) {
    if (job.centered)
      mean_ = mean_of(job.width, [&](int64_t i, auto lanes) HWY_ATTR { return load(x_ + i, lanes); });
    const float variance = mean_of(job.width, [&](int64_t i, auto lanes) HWY_ATTR {
      const Floats deviation = load(x_ + i, lanes) - splat(mean_);
      return deviation * deviation;
    });
    inverse_deviation_ = 1 / std::sqrt(variance + job.eps);
  }

  template <class Lanes>
  HWY_INLINE Floats at(int64_t i, Lanes lanes) const {
    return (load(x_ + i, lanes) - splat(mean_)) * inverse_deviation();
  }

  HWY_INLINE Floats inverse_deviation() const { return splat(inverse_deviation_); }

 private:
  const T* x_;
  float mean_ = 0;
  float inverse_deviation_;
};

template <class T>
void norm_row(const NormJob& job, int64_t row) {
  const NormalizedRow<T> normalized(job, row);
  const T* weight = job.weight.as<T>();
  const T* bias = job.bias.as<T>();
  T* out = job.out.as<T>() + row * job.width;
  for_each_vector(job.width, [&](int64_t i, auto lanes) HWY_ATTR {
    const Floats scaled = normalized.at(i, lanes) * load(weight + i, lanes);
    store(bias == nullptr ? scaled : scaled + load(bias + i, lanes), out + i, lanes);
  });
}

// The sums are padded to whole vectors.
template <class T>
void norm_row_backward(const NormBackwardJob& job, int64_t row, float* weight_sum, float* bias_sum) {
  const int64_t width = job.forward.width;
  const NormalizedRow<T> normalized(job.forward, row);
  const T* weight = job.forward.weight.as<T>();
  const T* grad_out = job.grad_out.as<T>() + row * width;
  const T* grad_residual = (job.grad_residual + row * width).as<T>();
  T* grad_x = job.grad_x.as<T>() + row * width;

  const auto grad_normalized = [&](int64_t i, auto lanes)
                                   HWY_ATTR { return load(grad_out + i, lanes) * load(weight + i, lanes); };
  const float mean = job.forward.centered ? mean_of(width, grad_normalized) : 0;
  const float projection = mean_of(width, [&](int64_t i, auto lanes) HWY_ATTR {
    return grad_normalized(i, lanes) * normalized.at(i, lanes);
  });
  for_each_vector(width, [&](int64_t i, auto lanes) HWY_ATTR {
    const Floats x = normalized.at(i, lanes);
    const Floats from_above = load(grad_out + i, lanes);
    const Floats grad = hn::NegMulAdd(x, splat(projection), grad_normalized(i, lanes) - splat(mean)) *
                        normalized.inverse_deviation();
    store(hn::MulAdd(from_above, x, load(weight_sum + i)), weight_sum + i);
    store(from_above + load(bias_sum + i), bias_sum + i);
    store(grad_residual == nullptr ? grad : grad + load(grad_residual + i, lanes), grad_x + i, lanes);
  });
}

void sum_bands(const float* sums, int64_t bands, int64_t stride, int64_t width, float* total) {
  if (total == nullptr) return;
  for_each_vector(width, [&](int64_t i, auto lanes) HWY_ATTR {
    Floats sum = splat(0);
    for (int64_t band = 0; band < bands; ++band) sum = sum + load(sums + band * stride + i);
    store(sum, total + i, lanes);
  });
}

void norm(const NormJob& job) {
  parallel_for(job.rows, grain_for(job.width), [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(job.x.type, [&]<class T>(T) HWY_ATTR {
      for (int64_t row = begin; row < end; ++row) norm_row<T>(job, row);
    });
  });
}

void norm_backward(const NormBackwardJob& job) {
  const Range rows{0, job.forward.rows};
  const int64_t bands = ceil_div(rows.size(), kBandRows);
  const int64_t stride = round_up(job.forward.width, kLineFloats);
  const auto sums = scratch(bands * stride, bands * stride);

  parallel_for(bands, grain_for(kBandRows * stride), [&](int64_t begin, int64_t end) HWY_ATTR {
    for (float* sum : sums) std::fill(sum + begin * stride, sum + end * stride, 0.0F);
    with_type(job.forward.x.type, [&]<class T>(T) HWY_ATTR {
      for (int64_t row = begin * kBandRows; row < std::min(end * kBandRows, rows.end); ++row) {
        const int64_t offset = row / kBandRows * stride;
        norm_row_backward<T>(job, row, sums[0] + offset, sums[1] + offset);
      }
    });
  });
  sum_bands(sums[0], bands, stride, job.forward.width, job.grad_weight);
  sum_bands(sums[1], bands, stride, job.forward.width, job.grad_bias);
}

}  // namespace
}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fullbore::kernels::cpu {

HWY_EXPORT(norm);
HWY_EXPORT(norm_backward);

void run(const NormJob& job) { HWY_DYNAMIC_DISPATCH(norm)(job); }
void run(const NormBackwardJob& job) { HWY_DYNAMIC_DISPATCH(norm_backward)(job); }

}  // namespace fullbore::kernels::cpu
#endif
