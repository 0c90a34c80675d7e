#pragma once

#include "fullbore/kernels/cuda/chunks.h"
#include "fullbore/kernels/dropout_hash.h"

// The kernels that depend on a token's position. A team takes a token.
namespace fullbore::kernels::cuda {

template <class T>
struct Rotate {
  int64_t tokens;
  int64_t length;
  int heads;
  int pairs;  // In a head.
  bool inverse;
  const float* cos;
  const float* sin;
  const T* x;
  T* out;

  Grid grid() const { return {tokens, lanes_for(heads * chunks_in(pairs), 256)}; }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const int64_t angles = team.index() % length * pairs;
    const auto chunks = static_cast<int>(chunks_in(pairs));
    team.each([&](int lane) {
      for (int task = lane; task < heads * chunks; task += team.lanes())
        turn((team.index() * heads + task / chunks) * 2 * pairs, angles, chunk_of(task % chunks, pairs));
    });
  }

  FULLBORE_BODY void turn(int64_t head, int64_t angles, Chunk chunk) const {
    const Loaded<T> real = load(x + head, chunk);
    const Loaded<T> imaginary = load(x + head + pairs, chunk);
    const Loaded<float> c = load(cos + angles, chunk);
    const Loaded<float> s = load(sin + angles, chunk);
    const auto sine = [&](int i) { return inverse ? -s[i] : s[i]; };
    store(out + head, chunk, [&](int i) { return real[i] * c[i] - imaginary[i] * sine(i); });
    store(out + head + pairs, chunk, [&](int i) { return imaginary[i] * c[i] + real[i] * sine(i); });
  }
};

template <class T>
struct Drop {
  int64_t rows;
  int64_t width;
  DropoutHash mask;
  int64_t first_sample;
  int64_t first_token;
  int64_t length;
  const T* x;
  const T* residual;  // Or none.
  T* out;

  Grid grid() const { return grid_of_rows(rows, width); }

  template <class Team>
  FULLBORE_BODY void operator()(const Team& team) const {
    const int64_t start = team.index() * width;
    const int64_t token = first_token + team.index();
    const uint32_t hash = with(with(mask.seed, first_sample + token / length), token % length);
    sweep(team, width, [&](Chunk chunk) {
      const Loaded<T> own = load(x + start, chunk);
      const Loaded<T> addend = load_or_zeros(residual, start, chunk);
      store(out + start, chunk, [&](int i) {
        const bool kept = static_cast<int32_t>(with(hash, chunk.first + i) >> 8) >= mask.threshold;
        return own[i] * (kept ? mask.gain : 0.0F) + addend[i];
      });
    });
  }

  FULLBORE_BODY uint32_t with(uint32_t hash, int64_t fact) const {
    return mix(hash ^ mix(static_cast<uint32_t>(fact) + mask.salt));
  }

  static FULLBORE_BODY uint32_t mix(uint32_t word) {
    word = (word ^ (word >> 16)) * DropoutHash::kFirstFactor;
    word = (word ^ (word >> 15)) * DropoutHash::kSecondFactor;
    return word ^ (word >> 15);
  }
};

}  // namespace fullbore::kernels::cuda
