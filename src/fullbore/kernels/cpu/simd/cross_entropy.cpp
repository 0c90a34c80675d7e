#include "fullbore/kernels/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fullbore/kernels/cpu/simd/cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include <cmath>
#include <limits>

#include "fullbore/kernels/cpu/parallel.h"
#include "fullbore/kernels/cpu/simd/jobs.h"
#include "fullbore/kernels/cpu/simd/math-inl.h"
#include "fullbore/kernels/cpu/simd/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {
namespace {

float highest_of(const float* logits, int64_t width) {
  const Floats lowest = splat(std::numeric_limits<float>::lowest());
  Floats highest = lowest;
  for_each_vector(width, [&](int64_t i, auto lanes) HWY_ATTR {
    highest = hn::Max(highest, pad(load(logits + i, lanes), lanes, lowest));
  });
  return max_of(highest);
}

// Writes e^(logit - highest), in whole vectors, and returns their sum. Meanwhile it asks for the next row.
double exponentiate(const float* logits, int64_t width, float highest, float* weights) {
  // One long fp32 sum would lose the many small terms that follow a large one.
  constexpr int64_t kRun = 32 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < width; first += kRun) {
    Floats sum = splat(0);
    for_each_vector(std::min(kRun, width - first), [&](int64_t i, auto lanes) HWY_ATTR {
      __builtin_prefetch(logits + width + first + i, 0, 2);
      const Floats weight =
          pad(exponential(load(logits + first + i, lanes) - splat(highest)), lanes, splat(0));
      store(weight, weights + first + i);
      sum = sum + weight;
    });
    total += sum_of(sum);
  }
  return total;
}

// Calls body(row, weights) for each row, on all threads, with room for the row's weights.
template <class Body>
void for_each_row(int64_t rows, int64_t width, const Body& body) {
  parallel_for(rows, grain_for(width), [&](int64_t begin, int64_t end) HWY_ATTR {
    float* weights = scratch(width)[0];
    for (int64_t row = begin; row < end; ++row) body(row, weights);
  });
}

void store_scaled(const float* weights, int64_t width, float factor, Array grad) {
  with_type(grad.type, [=]<class T>(T) HWY_ATTR {
    for_each_vector(width, [=](int64_t i, auto lanes) HWY_ATTR {
      store(load(weights + i) * splat(factor), grad.as<T>() + i, lanes);
    });
  });
}

void store_zeros(int64_t width, Array grad) { std::fill_n(grad.as<char>(), width * size_of(grad.type), 0); }

// Returns the row's loss.
float score_row(const CrossEntropyJob& job, int64_t row, float* weights) {
  const float* logits = job.logits + row * job.width;
  const Array grad = job.grad_logits + row * job.width;
  const int64_t target = job.targets[row];
  if (target < 0) {
    store_zeros(job.width, grad);
    return 0;
  }

  const float highest = highest_of(logits, job.width);
  const double total = exponentiate(logits, job.width, highest, weights);
  const double loss = std::log(total) + highest - logits[target];
  weights[target] = static_cast<float>(weights[target] - total);
  store_scaled(weights, job.width, static_cast<float>(job.grad_scale / total), grad);
  return static_cast<float>(loss);
}

void cross_entropy(const CrossEntropyJob& job) {
  for_each_row(job.rows, job.width,
               [&](int64_t row, float* weights) HWY_ATTR { job.losses[row] = score_row(job, row, weights); });
}

void log_sum_exp(const LogSumExpJob& job) {
  for_each_row(job.rows, job.width, [&](int64_t row, float* weights) HWY_ATTR {
    const float* logits = job.logits + row * job.width;
    const float highest = highest_of(logits, job.width);
    job.out[row] = static_cast<float>(std::log(exponentiate(logits, job.width, highest, weights)) + highest);
  });
}

void softmax_gradient(const SoftmaxGradientJob& job) {
  for_each_row(job.rows, job.width, [&](int64_t row, float* weights) HWY_ATTR {
    const Array grad = job.grad_logits + row * job.width;
    if (job.targets[row] < 0) return store_zeros(job.width, grad);

    exponentiate(job.logits + row * job.width, job.width, job.log_sum_exp[row], weights);
    const int64_t target = job.targets[row] - job.first_class;
    if (target >= 0 && target < job.width) weights[target] -= 1;
    store_scaled(weights, job.width, job.grad_scale, grad);
  });
}

}  // namespace
}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fullbore::kernels::cpu {

HWY_EXPORT(cross_entropy);
HWY_EXPORT(log_sum_exp);
HWY_EXPORT(softmax_gradient);

void run(const CrossEntropyJob& job) { HWY_DYNAMIC_DISPATCH(cross_entropy)(job); }
void run(const LogSumExpJob& job) { HWY_DYNAMIC_DISPATCH(log_sum_exp)(job); }
void run(const SoftmaxGradientJob& job) { HWY_DYNAMIC_DISPATCH(softmax_gradient)(job); }

}  // namespace fullbore::kernels::cpu
#endif
