#pragma once

#include <cfloat>
#include <cmath>

#include "fullbore/kernels/cuda/chunks.h"

// A team takes a token's logits. It reads them once for their softmax, and once more as it writes their
// gradient.
namespace fullbore::kernels::cuda {

// Of some logits. Each has the probability exp(logit - peak) / sum.
struct Softmax {
  float peak = -FLT_MAX;  // Finite, so that two empty parts combine.
  float sum = 0;

  FULLBORE_BODY float sum_under(float higher) const { return sum * expf(peak - higher); }
};

struct Logits {
  int64_t rows;
  int64_t width;
  const float* values;

  Grid grid() const { return grid_of_rows(rows, width, kMostLanes); }

  // Keeps the chunks aligned in a vocabulary like GPT-2's 50257.
  FULLBORE_BODY int skew(int64_t row) const { return static_cast<int>(row * width % kChunk); }

  template <class Team>
  FULLBORE_BODY Softmax softmax(const Team& team) const {
    const auto combine = [](Softmax a, Softmax b) {
      const float peak = fmaxf(a.peak, b.peak);
      return Softmax{peak, a.sum_under(peak) + b.sum_under(peak)};
    };
    return team.reduce(Softmax{}, combine, [&](int lane) {
      Softmax own;
      for_chunks(team, lane, width, skew(team.index()), [&](Chunk chunk) {
        const Loaded<float> x = load(values + team.index() * width, chunk);
        float peak = own.peak;
        unrolled([&](int i) { peak = chunk.has(i) ? fmaxf(peak, x[i]) : peak; });
        own = {peak, own.sum_under(peak) + total(chunk, [&](int i) { return expf(x[i] - peak); })};
      });
      return own;
    });
  }
};

template <class T>
struct LogitGradient {
  const int64_t* targets;
  int64_t ignored;  // The target that has no loss.
  float scale;
  T* values;  // They may be the logits.

  // The lane that has the column `target` calls on_target(logit), while that is still there.
  template <class Team, class OnTarget>
  FULLBORE_BODY void write(const Team& team, const Logits& logits, Softmax softmax, int64_t target,
                           const OnTarget& on_target) const {
    const int64_t start = team.index() * logits.width;
    const float share = 1 / softmax.sum;
    team.each([&](int lane) {
      for_chunks(team, lane, logits.width, logits.skew(team.index()), [&](Chunk chunk) {
        const Loaded<float> x = load(logits.values + start, chunk);
        const bool has_target = target >= chunk.first && target < chunk.first + chunk.count;
        const int hot = has_target ? static_cast<int>(target - chunk.first) : -1;
        if (has_target) on_target(logits.values[start + target]);
        store(values + start, chunk,
              [&](int i) { return (expf(x[i] - softmax.peak) * share - (i == hot ? 1.0F : 0.0F)) * scale; });
      });
    });
  }

  template <class Team>
  FULLBORE_BODY void clear(const Team& team, int64_t width) const {
    sweep(team, width,
          [&](Chunk chunk) { store(values + team.index() * width, chunk, [](int) { return 0.0F; }); });
  }
};

template <class T>
struct CrossEntropy {
  Logits logits;
  LogitGradient<T> grad;
  float* losses;

  Grid grid() const { return logits.grid(); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const int64_t target = grad.targets[team.index()];
    float& loss = losses[team.index()];
    if (target < 0 || target >= logits.width) {
      // Only the host could refuse a target that is no class. Here it spoils the loss, and the step is
      // skipped.
      team.each([&](int lane) {
        if (lane == 0) loss = target == grad.ignored ? 0 : NAN;
      });
      return grad.clear(team, logits.width);
    }
    const Softmax softmax = logits.softmax(team);
    grad.write(team, logits, softmax, target,
               [&](float logit) { loss = softmax.peak - logit + logf(softmax.sum); });
  }
};

struct LogSumExp {
  Logits logits;
  float* out;

  Grid grid() const { return logits.grid(); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const Softmax softmax = logits.softmax(team);
    team.each([&](int lane) {
      if (lane == 0) out[team.index()] = softmax.peak + logf(softmax.sum);
    });
  }
};

template <class T>
struct SoftmaxGradient {
  Logits logits;
  LogitGradient<T> grad;
  const float* log_sum_exp;
  int64_t first_class;

  Grid grid() const { return logits.grid(); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const int64_t target = grad.targets[team.index()];
    if (target == grad.ignored) return grad.clear(team, logits.width);
    grad.write(team, logits, Softmax{log_sum_exp[team.index()], 1}, target - first_class, [](float) {});
  }
};

}  // namespace fullbore::kernels::cuda
