#pragma once

#include <cmath>

#include "fullbore/kernels/cuda/chunks.h"

// Each lane keeps one chunk of the row in its registers, so nothing is read twice.
namespace fullbore::kernels::cuda {

inline constexpr int64_t kWidestNorm = int64_t{kMostLanes} * kChunk;

// A row's element x becomes (x - mean) * inverse_deviation.
struct Statistics {
  float mean;
  float inverse_deviation;

  FULLBORE_BODY float normalize(float x) const { return (x - mean) * inverse_deviation; }
};

template <class T>
struct NormInput {
  int64_t rows;
  int64_t width;
  bool centered;
  float eps;
  const T* x;
  const T* weight;

  int lanes() const { return lanes_for(chunks_in(width), kMostLanes); }
  FULLBORE_BODY Chunk chunk(int lane) const { return chunk_of(lane, width); }
  FULLBORE_BODY float mean_of(float sum) const { return sum / static_cast<float>(width); }

  // In two rounds, since the mean of the squares less the squared mean would cancel.
  template <class Team, class Row>
  FULLBORE_BODY Statistics statistics(const Team& team, const Row& row) const {
    const auto average = [&](const auto& term) {
      return mean_of(
          sum(team, [&](int lane) { return total(chunk(lane), [&](int i) { return term(row[lane][i]); }); }));
    };
    const float mean = centered ? average([](float value) { return value; }) : 0;
    const float variance = average([&](float value) { return (value - mean) * (value - mean); });
    return {mean, 1 / sqrtf(variance + eps)};
  }
};

template <class T>
struct Normalize {
  NormInput<T> in;
  const T* bias;  // Or none.
  T* out;

  Grid grid() const { return {in.rows, in.lanes()}; }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const int64_t start = team.index() * in.width;
    const auto x = team.keep([&](int lane) { return load(in.x + start, in.chunk(lane)); });
    const Statistics row = in.statistics(team, x);
    team.each([&](int lane) {
      const Chunk chunk = in.chunk(lane);
      const Loaded<T> gain = load(in.weight, chunk);
      const Loaded<T> shift = load_or_zeros(bias, 0, chunk);
      store(out + start, chunk, [&](int i) { return row.normalize(x[lane][i]) * gain[i] + shift[i]; });
    });
  }
};

// A team takes every n-th row, and sums their terms of the parameters' gradients in its registers.
template <class T>
struct NormalizeBackward {
  NormInput<T> in;
  const T* grad_out;
  const T* grad_residual;  // Or none.
  T* grad_x;
  float* weight_sums;  // [teams, width], or none
  float* bias_sums;    // The same.

  // Enough lanes to fill a large GPU. More would only leave more sums to add up.
  static Grid grid_for(const NormInput<T>& in) {
    constexpr int64_t kLanesInAll = 1 << 18;
    return {std::min(in.rows, kLanesInAll / in.lanes()), in.lanes()};
  }
  Grid grid() const { return grid_for(in); }

  struct Sums {
    Floats weight;
    Floats bias;
  };

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    auto sums = team.keep([](int) { return Sums{}; });
    for (int64_t row = team.index(); row < in.rows; row += team.count()) add_row(team, row * in.width, sums);

    const int64_t start = team.index() * in.width;
    team.each([&](int lane) {
      const Sums& own = sums[lane];
      if (weight_sums != nullptr)
        store(weight_sums + start, in.chunk(lane), [&](int i) { return own.weight[i]; });
      if (bias_sums != nullptr) store(bias_sums + start, in.chunk(lane), [&](int i) { return own.bias[i]; });
    });
  }

  // Of the normalized row.
  struct Normalized {
    Floats values;
    Floats grad;
  };

  template <class Team, class LaneSums>
  FULLBORE_BODY void add_row(const Team& team, int64_t start, LaneSums& sums) const {
    const auto x = team.keep([&](int lane) { return load(in.x + start, in.chunk(lane)); });
    const auto grad = team.keep([&](int lane) { return load(grad_out + start, in.chunk(lane)); });
    const Statistics row = in.statistics(team, x);
    const auto normalized = team.keep([&](int lane) {
      const Loaded<T> gain = load(in.weight, in.chunk(lane));
      Normalized own;
      unrolled([&](int i) {
        own.values.at[i] = row.normalize(x[lane][i]);
        own.grad.at[i] = grad[lane][i] * gain[i];
        sums[lane].weight.at[i] += grad[lane][i] * own.values[i];
        sums[lane].bias.at[i] += grad[lane][i];
      });
      return own;
    });

    // What the norm takes out of a gradient: its mean, and its part along the row itself.
    const Pair parts = sum(team, [&](int lane) {
      const Normalized& own = normalized[lane];
      return Pair{total(in.chunk(lane), [&](int i) { return own.grad[i]; }),
                  total(in.chunk(lane), [&](int i) { return own.grad[i] * own.values[i]; })};
    });
    const float mean = in.centered ? in.mean_of(parts.first) : 0;
    const float along = in.mean_of(parts.second);

    team.each([&](int lane) {
      const Normalized& own = normalized[lane];
      const Loaded<T> residual = load_or_zeros(grad_residual, start, in.chunk(lane));
      store(grad_x + start, in.chunk(lane), [&](int i) {
        return (own.grad[i] - mean - own.values[i] * along) * row.inverse_deviation + residual[i];
      });
    });
  }
};

}  // namespace fullbore::kernels::cuda
