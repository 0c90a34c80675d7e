#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "fullbore/kernels/cuda/team.h"

// A lane moves a *chunk* of a row at a time. Which elements it gets never depends on their address, so
// neither does the order of a sum. The address only decides whether they move as one.
namespace fullbore::kernels::cuda {

using Bf16 = c10::BFloat16;
using Fp16 = c10::Half;

inline constexpr int kChunk = 8;
inline constexpr size_t kWidestAccess = 16;  // Bytes.

// Neighbours, aligned for the widest access that they fill.
template <class T, int kCount = kChunk>
struct alignas(std::min(sizeof(T) * kCount, size_t{kWidestAccess})) Pack {
  T at[kCount];

  FULLBORE_BODY float operator[](int i) const { return static_cast<float>(at[i]); }
};

using Floats = Pack<float>;

// A pack as it came from memory. To take it apart is to wait for it, so that is left until an element is
// used, and a lane's loads overlap.
template <class T>
struct Loaded {
  uint32_t words[sizeof(Pack<T>) / sizeof(uint32_t)];

  FULLBORE_BODY float operator[](int i) const {
    if constexpr (sizeof(T) == sizeof(float)) {
      return std::bit_cast<float>(words[i]);
    } else {
      return static_cast<float>(T(static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16)), T::from_bits()));
    }
  }
};

template <int kCount = kChunk, class Work>
FULLBORE_BODY void unrolled(const Work& work) {
  FULLBORE_UNROLL
  for (int i = 0; i < kCount; ++i) work(i);
}

struct Chunk {
  int64_t first;
  int count;  // Less than kChunk at the ends of a row.

  FULLBORE_BODY bool has(int i) const { return i < count; }
};

constexpr int64_t chunks_in(int64_t width) { return ceil_div(width, kChunk); }

// With a `skew`, the first chunk is that much shorter. A chunk past the end is empty.
FULLBORE_BODY Chunk chunk_of(int64_t index, int64_t width, int skew = 0) {
  const int64_t first = std::min(std::max<int64_t>(index * kChunk - skew, 0), width);
  return {first, static_cast<int>(std::min((index + 1) * kChunk - skew, width) - first)};
}

// Calls work(chunk) on this lane's share of a row.
template <class Team, class Work>
FULLBORE_BODY void for_chunks(const Team& team, int lane, int64_t width, int skew, const Work& work) {
  for (int64_t index = lane; index * kChunk - skew < width; index += team.lanes())
    work(chunk_of(index, width, skew));
}

// The whole team goes through a row.
template <class Team, class Work>
FULLBORE_BODY void sweep(const Team& team, int64_t width, const Work& work) {
  team.each([&](int lane) { for_chunks(team, lane, width, 0, work); });
}

// The same, and the sum of what work(chunk) returns.
template <class Team, class Work>
FULLBORE_BODY float sweep_sum(const Team& team, int64_t width, const Work& work) {
  return sum(team, [&](int lane) {
    float own = 0;
    for_chunks(team, lane, width, 0, [&](Chunk chunk) { own += work(chunk); });
    return own;
  });
}

// A team for each row.
constexpr Grid grid_of_rows(int64_t rows, int64_t width, int most_lanes = 256) {
  return {rows, lanes_for(chunks_in(width), most_lanes)};
}

// The sum of term(i) over the elements that the chunk has.
template <class Term>
FULLBORE_BODY float total(Chunk chunk, const Term& term) {
  float sum = 0;
  unrolled([&](int i) { sum += chunk.has(i) ? term(i) : 0.0F; });
  return sum;
}

template <class T>
FULLBORE_BODY bool moves_as_one(const T* row, Chunk chunk) {
  return chunk.count == kChunk && reinterpret_cast<uintptr_t>(row + chunk.first) % alignof(Pack<T>) == 0;
}

// Zeros fill a short chunk.
template <class T>
FULLBORE_BODY Loaded<T> load(const T* row, Chunk chunk) {
  if (moves_as_one(row, chunk)) {
    const Pack<T> whole = *reinterpret_cast<const Pack<T>*>(row + chunk.first);
    return std::bit_cast<Loaded<T>>(whole);
  }
  Pack<T> pack;
  unrolled([&](int i) { pack.at[i] = chunk.has(i) ? row[chunk.first + i] : T{}; });
  return std::bit_cast<Loaded<T>>(pack);
}

// From a tensor that may be missing, at the row that starts with the element `start`.
template <class T>
FULLBORE_BODY Loaded<T> load_or_zeros(const T* tensor, int64_t start, Chunk chunk) {
  return tensor != nullptr ? load(tensor + start, chunk) : Loaded<T>{};
}

// Rounds value(i) to nearest even.
template <class T, class Value>
FULLBORE_BODY void store(T* row, Chunk chunk, const Value& value) {
  Pack<T> pack;
  unrolled([&](int i) { pack.at[i] = T(value(i)); });
  if (moves_as_one(row, chunk)) {
    *reinterpret_cast<Pack<T>*>(row + chunk.first) = pack;
    return;
  }
  unrolled([&](int i) {
    if (chunk.has(i)) row[chunk.first + i] = pack.at[i];
  });
}

}  // namespace fullbore::kernels::cuda
