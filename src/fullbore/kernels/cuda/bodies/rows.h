#pragma once

#include "fullbore/kernels/cuda/chunks.h"

// The kernels that pick rows by index. They trust the indices, which only the host could refuse.
namespace fullbore::kernels::cuda {

template <class T>
struct GatherRows {
  int64_t count;
  int64_t width;
  const int64_t* rows;
  const T* table;
  T* out;

  Grid grid() const { return grid_of_rows(count, width); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const int64_t row = rows[team.index()];
    sweep(team, width, [&](Chunk chunk) {
      const Loaded<T> found = row >= 0 ? load(table + row * width, chunk) : Loaded<T>{};
      store(out + team.index() * width, chunk, [&](int i) { return found[i]; });
    });
  }
};

// The terms are sorted by their row of the table. The team of a row's first term adds all of them, in order.
template <class T>
struct AddRows {
  int64_t count;
  int64_t width;
  const int64_t* rows;
  const int64_t* sources;  // Of each term, its row of x.
  const T* x;
  float* table;

  Grid grid() const { return grid_of_rows(count, width, kMostLanes); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const int64_t first = team.index();
    const int64_t row = rows[first];
    if (row < 0 || (first > 0 && rows[first - 1] == row)) return;
    sweep(team, width, [&](Chunk chunk) {
      auto sum = std::bit_cast<Floats>(load(table + row * width, chunk));
      for (int64_t term = first; term < count && rows[term] == row; ++term) {
        const Loaded<T> addend = load(x + sources[term] * width, chunk);
        unrolled([&](int i) { sum.at[i] += addend[i]; });
      }
      store(table + row * width, chunk, [&](int i) { return sum[i]; });
    });
  }
};

// A team takes a token, which has some terms.
struct Mixture {
  int64_t tokens;
  int64_t terms;
  int64_t width;
  const int64_t* rows;
  const float* weights;  // Or none.

  Grid grid() const { return grid_of_rows(tokens, width); }
  FULLBORE_BODY int64_t start(int64_t term) const { return rows[term] * width; }
  FULLBORE_BODY float weight(int64_t term) const { return weights != nullptr ? weights[term] : 1; }
};

template <class T>
struct MixRows {
  Mixture mixture;
  const T* x;
  const T* addend;  // Or none.
  T* out;

  Grid grid() const { return mixture.grid(); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const int64_t token = team.index();
    sweep(team, mixture.width, [&](Chunk chunk) {
      const Loaded<T> last = load_or_zeros(addend, token * mixture.width, chunk);
      Floats sum{};
      for (int64_t term = token * mixture.terms; term < (token + 1) * mixture.terms; ++term) {
        const Loaded<T> row = load(x + mixture.start(term), chunk);
        const float weight = mixture.weight(term);
        unrolled([&](int i) { sum.at[i] += row[i] * weight; });
      }
      store(out + token * mixture.width, chunk, [&](int i) { return sum[i] + last[i]; });
    });
  }
};

template <class T>
struct MixRowsBackward {
  Mixture mixture;
  const T* x;  // If there are grad_weights.
  const T* grad_out;
  T* grad_x;
  float* grad_weights;  // Or none.

  Grid grid() const { return mixture.grid(); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const int64_t token = team.index();
    for (int64_t term = token * mixture.terms; term < (token + 1) * mixture.terms; ++term) {
      const int64_t start = mixture.start(term);
      const float weight = mixture.weight(term);
      const float product = sweep_sum(team, mixture.width, [&](Chunk chunk) {
        const Loaded<T> grad = load(grad_out + token * mixture.width, chunk);
        const Loaded<T> row = load_or_zeros(x, start, chunk);
        store(grad_x + start, chunk, [&](int i) { return grad[i] * weight; });
        return total(chunk, [&](int i) { return grad[i] * row[i]; });
      });
      team.each([&](int lane) {
        if (lane == 0 && grad_weights != nullptr) grad_weights[term] = product;
      });
    }
  }
};

}  // namespace fullbore::kernels::cuda
