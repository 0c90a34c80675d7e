#pragma once

#include <cstdint>
#include <functional>

namespace fullbore::kernels::cpu {

// The threads that torch gives the calling rank.
int thread_count();

// Calls body(begin, end) on parts of [0, count), at most one a thread and none much smaller than `grain`.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// The same for a lambda, which std::function would otherwise copy to the heap.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  parallel_for(count, grain, std::function<void(int64_t, int64_t)>(std::cref(body)));
}

}  // namespace fullbore::kernels::cpu
