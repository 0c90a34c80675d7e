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

// Returns the row's loss.
template <class T>
float score_row(const CrossEntropyJob& job, int64_t row, float* weights) {
  const float* logits = job.logits + row * job.width;
  T* grad = job.grad_logits.as<T>() + row * job.width;
  const int64_t target = job.targets[row];
  if (target < 0) {
    std::fill_n(grad, job.width, T{});
    return 0;
  }

  const float highest = highest_of(logits, job.width);
  const double total = exponentiate(logits, job.width, highest, weights);
  const double loss = std::log(total) + highest - logits[target];
  weights[target] = static_cast<float>(weights[target] - total);
  const Floats factor = splat(static_cast<float>(job.grad_scale / total));
  for_each_vector(
      job.width, [&](int64_t i, auto lanes) HWY_ATTR { store(load(weights + i) * factor, grad + i, lanes); });
  return static_cast<float>(loss);
}

void cross_entropy(const CrossEntropyJob& job) {
  parallel_for(job.rows, grain_for(job.width), [&](int64_t begin, int64_t end) HWY_ATTR {
    float* weights = scratch(job.width)[0];
    with_type(job.grad_logits.type, [&]<class T>(T) HWY_ATTR {
      for (int64_t row = begin; row < end; ++row) job.losses[row] = score_row<T>(job, row, weights);
    });
  });
}

}  // namespace
}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fullbore::kernels::cpu {

HWY_EXPORT(cross_entropy);

void run(const CrossEntropyJob& job) { HWY_DYNAMIC_DISPATCH(cross_entropy)(job); }

}  // namespace fullbore::kernels::cpu
#endif
