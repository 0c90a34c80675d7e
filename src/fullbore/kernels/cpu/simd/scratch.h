#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "fullbore/base/arithmetic.h"

namespace fullbore::kernels::cpu {

inline constexpr int64_t kLineBytes = 64;
inline constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

struct alignas(kLineBytes) CacheLine {
  std::array<float, kLineFloats> floats;
};

// The calling thread's working memory. It only grows, so a steady run allocates nothing.
inline std::vector<CacheLine>& scratch_lines() {
  thread_local std::vector<CacheLine> lines;
  return lines;
}

// Buffers of so many floats, each on cache lines of its own. They hold rubbish, and last until the thread's
// next call.
template <class... Sizes>
std::array<float*, sizeof...(Sizes)> scratch(Sizes... sizes) {
  std::vector<CacheLine>& lines = scratch_lines();
  const auto needed = static_cast<size_t>((ceil_div(sizes, kLineFloats) + ...));
  if (lines.size() < needed) lines = std::vector<CacheLine>(needed);

  CacheLine* next = lines.data();
  const auto take = [&](int64_t size) {
    return reinterpret_cast<float*>(std::exchange(next, next + ceil_div(size, kLineFloats)));
  };
  return {take(sizes)...};
}

}  // namespace fullbore::kernels::cpu
