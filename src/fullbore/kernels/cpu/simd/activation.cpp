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

// Calls body(Function{}, T{}, begin, end) on parts of the job.
template <class Body>
void in_parts(const ActivateJob& job, const Body& body) {
  parallel_for(job.count, grain_for(1), [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(job.x.type, [&](auto element) HWY_ATTR {
      switch (job.activation) {
        case Activation::Silu:
          return body(Silu{}, element, begin, end);
        case Activation::Gelu:
          return body(Gelu{}, element, begin, end);
        case Activation::GeluTanh:
          return body(GeluTanh{}, element, begin, end);
        case Activation::Relu:
          return body(Relu{}, element, begin, end);
      }
    });
  });
}

void activate(const ActivateJob& job) {
  in_parts(job, [&]<class Function, class T>(Function, T, int64_t begin, int64_t end) HWY_ATTR {
    const T* x = (job.x + begin).as<T>();
    const T* up = (job.up + begin).as<T>();
    T* out = (job.out + begin).as<T>();
    for_each_vector(end - begin, [=](int64_t i, auto lanes) HWY_ATTR {
      const Floats value = Function::at(load(x + i, lanes)).value;
      store(up == nullptr ? value : value * load(up + i, lanes), out + i, lanes);
    });
  });
}

void activate_backward(const ActivateBackwardJob& job) {
  in_parts(job.forward, [&]<class Function, class T>(Function, T, int64_t begin, int64_t end) HWY_ATTR {
    const T* x = (job.forward.x + begin).as<T>();
    const T* up = (job.forward.up + begin).as<T>();
    const T* grad_out = (job.grad_out + begin).as<T>();
    T* grad_x = (job.grad_x + begin).as<T>();
    T* grad_up = (job.grad_up + begin).as<T>();
    for_each_vector(end - begin, [=](int64_t i, auto lanes) HWY_ATTR {
      const Tangent tangent = Function::at(load(x + i, lanes));
      const Floats grad = load(grad_out + i, lanes);
      const Floats grad_value = up == nullptr ? grad : grad * load(up + i, lanes);
      if (up != nullptr) store(grad * tangent.value, grad_up + i, lanes);
      store(grad_value * tangent.slope, grad_x + i, lanes);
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
