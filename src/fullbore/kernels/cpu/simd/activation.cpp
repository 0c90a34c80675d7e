#include "fullbore/kernels/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fullbore/kernels/cpu/simd/activation.cpp"
#include <hwy/foreach_target.h>

#include "fullbore/kernels/cpu/parallel.h"
#include "fullbore/kernels/cpu/simd/jobs.h"
#include "fullbore/kernels/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Tangent times_input(Floats x, Tangent gate) {
  return {x * gate.value, hn::MulAdd(x, gate.slope, gate.value)};
}

struct Silu {
  static HWY_INLINE Tangent at(Floats x) { return times_input(x, sigmoid(x)); }
};

struct Gelu {
  static HWY_INLINE Tangent at(Floats x) { return times_input(x, normal_distribution(x)); }
};

struct GeluTanh {
  // The gate is (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
  static HWY_INLINE Tangent at(Floats x) {
    constexpr float kLinear = 1.59576912F;
    constexpr float kCubic = kLinear * 0.044715F;
    const Tangent gate = sigmoid(x * polynomial(x * x, kCubic, kLinear));
    return times_input(x, {gate.value, gate.slope * polynomial(x * x, 3 * kCubic, kLinear)});
  }
};

struct Relu {
  static HWY_INLINE Tangent at(Floats x) {
    const auto off = x <= splat(0);
    return {hn::IfThenZeroElse(off, x), hn::IfThenZeroElse(off, splat(1))};
  }
};

// The kernels first evaluate the function on a *run* of elements, and then use the results. As one loop, the
// chain of dependent instructions would be too long for the CPU to overlap its turns.
constexpr int64_t kRun = 256;

struct Tangents {
  std::array<float, kRun> values;
  std::array<float, kRun> slopes;
};

template <class Function, bool kSlopes, class T>
HWY_NOINLINE void evaluate(const T* x, int64_t count, Tangents& tangents) {
  for_each_vector(count, [&](int64_t i, auto lanes) HWY_ATTR {
    const Tangent tangent = Function::at(load(x + i, lanes));
    store(tangent.value, &tangents.values[i]);
    if constexpr (kSlopes) store(tangent.slope, &tangents.slopes[i]);
  });
}

template <bool kSlopes, class T>
void evaluate(Activation activation, const T* x, int64_t count, Tangents& tangents) {
  switch (activation) {
    case Activation::Silu:
      return evaluate<Silu, kSlopes>(x, count, tangents);
    case Activation::Gelu:
      return evaluate<Gelu, kSlopes>(x, count, tangents);
    case Activation::GeluTanh:
      return evaluate<GeluTanh, kSlopes>(x, count, tangents);
    case Activation::Relu:
      return evaluate<Relu, kSlopes>(x, count, tangents);
  }
}

// Calls body(T{}, first, count, tangents) for each run, on all threads.
template <bool kSlopes, class Body>
void for_each_run(const ActivateJob& job, const Body& body) {
  parallel_for(job.count, grain_for(1), [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(job.x.type, [&]<class T>(T) HWY_ATTR {
      HWY_ALIGN Tangents tangents;
      for (int64_t first = begin; first < end; first += kRun) {
        const int64_t count = std::min(kRun, end - first);
        evaluate<kSlopes>(job.activation, job.x.as<T>() + first, count, tangents);
        body(T{}, first, count, tangents);
      }
    });
  });
}

void activate(const ActivateJob& job) {
  for_each_run<false>(job, [&]<class T>(T, int64_t first, int64_t count, const Tangents& tangents) HWY_ATTR {
    const T* up = (job.up + first).as<T>();
    T* out = (job.out + first).as<T>();
    for_each_vector(count, [&](int64_t i, auto lanes) HWY_ATTR {
      const Floats value = load(&tangents.values[i]);
      store(up == nullptr ? value : value * load(up + i, lanes), out + i, lanes);
    });
  });
}

void activate_backward(const ActivateBackwardJob& job) {
  for_each_run<true>(job.forward,
                     [&]<class T>(T, int64_t first, int64_t count, const Tangents& tangents) HWY_ATTR {
                       const T* up = (job.forward.up + first).as<T>();
                       const T* grad_out = (job.grad_out + first).as<T>();
                       T* grad_x = (job.grad_x + first).as<T>();
                       T* grad_up = (job.grad_up + first).as<T>();
                       for_each_vector(count, [&](int64_t i, auto lanes) HWY_ATTR {
                         const Floats grad = load(grad_out + i, lanes);
                         const Floats grad_value = up == nullptr ? grad : grad * load(up + i, lanes);
                         if (up != nullptr) store(grad * load(&tangents.values[i]), grad_up + i, lanes);
                         store(grad_value * load(&tangents.slopes[i]), grad_x + i, lanes);
                       });
                     });
}

}  // namespace
}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fullbore::kernels::cpu {

HWY_EXPORT(activate);
HWY_EXPORT(activate_backward);

void run(const ActivateJob& job) { HWY_DYNAMIC_DISPATCH(activate)(job); }
void run(const ActivateBackwardJob& job) { HWY_DYNAMIC_DISPATCH(activate_backward)(job); }

}  // namespace fullbore::kernels::cpu
#endif
