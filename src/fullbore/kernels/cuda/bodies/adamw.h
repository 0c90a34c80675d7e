#pragma once

#include "fullbore/kernels/cuda/bodies/planes.h"

namespace fullbore::kernels::cuda {

// The step of adamw_step.h. It reads and writes each byte of the state once.
template <class Masters, class Moments>
struct AdamW {
  int64_t tiles;
  const Quad<float>* gradient;
  AdamWCoefficients c;
  Dither dither;
  Masters masters;
  Moments firsts;
  Moments seconds;
  Quad<typename Masters::Weight>* preview;  // If there is one, it gets the weights and the state stays.

  Grid grid() const { return {tiles, kWarp}; }

  struct State {
    Quad<float> masters;
    Quad<float> firsts;
    Quad<float> seconds;
  };

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const int64_t first_quad = team.index() * kWarp;
    auto next = team.keep([&](int lane) { return advance(first_quad + lane); });
    if (preview != nullptr) {
      return team.each([&](int lane) {
        preview[first_quad + lane] = rounded<typename Masters::Weight>(next[lane].masters);
      });
    }
    team.each([&](int lane) { masters.put(first_quad + lane, next[lane].masters, next[lane].seconds); });
    firsts.template put<kFirstSquarings>(team, dither, [&](int lane) { return next[lane].firsts; });
    seconds.template put<kSecondSquarings>(team, dither, [&](int lane) { return next[lane].seconds; });
  }

  FULLBORE_BODY State advance(int64_t quad) const {
    const Quad<float> gradients = gradient[quad];
    State state;
    state.firsts = firsts.template get<kFirstSquarings>(quad);
    state.seconds = seconds.template get<kSecondSquarings>(quad);
    state.masters = masters.get(quad, state.seconds);
    unrolled<kQuad>([&](int i) {
      const float g = gradients[i] * c.gradient_scale;
      float first = state.firsts[i] * c.beta1 + g * c.gain1;
      float second = fabsf(state.seconds[i]) * c.beta2 + g * g * c.gain2;
      if (second < kSmallestSecond) first = second = 0;
      if (fabsf(first) < kSmallestFirst) first = 0;
      state.masters.at[i] = state.masters[i] * c.decay - first / (sqrtf(second) + c.eps) * c.step_size;
      state.firsts.at[i] = first;
      state.seconds.at[i] = second;
    });
    return state;
  }
};

// Between shared masters and plain fp32. `Word` is an unsigned integer as wide as a second moment, whose top
// bit is its sign however it is stored.
template <class Word>
struct ConvertMasters {
  int64_t tiles;
  bool stores;  // Otherwise it loads.
  SharedMasters shared;
  Quad<Word>* seconds;
  Quad<float>* plain;

  Grid grid() const { return {tiles, kWarp}; }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    constexpr uint32_t kSign = uint32_t{1} << (8 * sizeof(Word) - 1);
    team.each([&](int lane) {
      const int64_t quad = team.index() * kWarp + lane;
      const Quad<Word> words = seconds[quad];
      Quad<float> signs = quad_of<float>([&](int i) { return words.at[i] >= kSign ? -1 : 1; });
      if (stores) {
        shared.put(quad, Quad<float>(plain[quad]), signs);
        seconds[quad] =
            quad_of<Word>([&](int i) { return (words.at[i] & ~kSign) | (signs[i] < 0 ? kSign : 0); });
      } else {
        plain[quad] = shared.get(quad, signs);
      }
    });
  }
};

}  // namespace fullbore::kernels::cuda
