#pragma once

#include <cmath>
#include <numbers>

#include "fullbore/kernels/activation.h"
#include "fullbore/kernels/cuda/chunks.h"

namespace fullbore::kernels::cuda {

// An activation is x times a *gate* between 0 and 1.
struct Gate {
  float value;
  float slope;
};

// sigmoid(u), for a u that has this slope.
FULLBORE_BODY Gate logistic(float u, float slope) {
  const float value = 1 / (1 + expf(-u));
  return {value, value * (1 - value) * slope};
}

template <Activation kActivation>
FULLBORE_BODY Gate gate_of(float x) {
  constexpr float kRootOfHalf = std::numbers::sqrt2_v<float> / 2;
  constexpr float kPeak = kRootOfHalf * std::numbers::inv_sqrtpi_v<float>;  // Of the normal density.
  constexpr float kCubic = 0.044715F;
  if constexpr (kActivation == Activation::Silu) {
    return logistic(x, 1);
  } else if constexpr (kActivation == Activation::Gelu) {
    return {erfcf(-x * kRootOfHalf) / 2, kPeak * expf(-x * x / 2)};
  } else if constexpr (kActivation == Activation::GeluTanh) {
    return logistic(4 * kPeak * x * (1 + kCubic * x * x), 4 * kPeak * (1 + 3 * kCubic * x * x));
  } else {
    return {x > 0 ? 1.0F : 0.0F, 0};
  }
}

struct Activated {
  Floats value;
  Floats slope;
};

template <Activation kActivation, class T>
FULLBORE_BODY Activated activated(const Loaded<T>& x) {
  Activated result;
  unrolled([&](int i) {
    const Gate gate = gate_of<kActivation>(x[i]);
    const bool shut = kActivation == Activation::Relu && x[i] <= 0;  // Even at minus infinity.
    result.value.at[i] = shut ? 0 : x[i] * gate.value;
    result.slope.at[i] = kActivation == Activation::Relu ? gate.value : gate.value + x[i] * gate.slope;
  });
  return result;
}

// A lane takes one chunk of the flat tensors.
template <class T>
struct ActivationInput {
  Activation activation;
  int64_t count;
  const T* x;
  const T* up;  // Or none.

  Grid grid() const {
    constexpr int kLanes = 256;
    return {ceil_div(chunks_in(count), kLanes), kLanes};
  }

  template <class Team>
  FULLBORE_BODY Chunk chunk(const Team& team, int lane) const {
    return chunk_of(team.index() * team.lanes() + lane, count);
  }

  FULLBORE_BODY Activated activate(Chunk chunk) const {
    const Loaded<T> own = load(x, chunk);
    switch (activation) {
      case Activation::Silu:
        return activated<Activation::Silu>(own);
      case Activation::Gelu:
        return activated<Activation::Gelu>(own);
      case Activation::GeluTanh:
        return activated<Activation::GeluTanh>(own);
      case Activation::Relu:
        break;
    }
    return activated<Activation::Relu>(own);
  }

  FULLBORE_BODY float times_up(float value, const Loaded<T>& factors, int i) const {
    return up != nullptr ? value * factors[i] : value;
  }
};

template <class T>
struct Activate {
  ActivationInput<T> in;
  T* out;

  Grid grid() const { return in.grid(); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    team.each([&](int lane) {
      const Chunk chunk = in.chunk(team, lane);
      const Loaded<T> up = load_or_zeros(in.up, 0, chunk);
      const Activated x = in.activate(chunk);
      store(out, chunk, [&](int i) { return in.times_up(x.value[i], up, i); });
    });
  }
};

template <class T>
struct ActivateBackward {
  ActivationInput<T> in;
  const T* grad_out;
  T* grad_x;
  T* grad_up;  // If there is an `up`.

  Grid grid() const { return in.grid(); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    team.each([&](int lane) {
      const Chunk chunk = in.chunk(team, lane);
      const Loaded<T> up = load_or_zeros(in.up, 0, chunk);
      const Loaded<T> grad = load(grad_out, chunk);
      const Activated x = in.activate(chunk);
      store(grad_x, chunk, [&](int i) { return in.times_up(grad[i], up, i) * x.slope[i]; });
      if (in.up != nullptr) store(grad_up, chunk, [&](int i) { return grad[i] * x.value[i]; });
    });
  }
};

}  // namespace fullbore::kernels::cuda
