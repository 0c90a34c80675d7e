// libtorch's OpenMP runtime is not instrumented, so the thread sanitizer would not see a parallel loop start
// and end. This stands in front of the runtime and tells it. Races among the threads of a loop are still
// found.

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

namespace {

using Body = void (*)(void*);

struct Region {
  Body body;
  void* data;
  char end = 0;  // Only its address counts. A mark apart from the start's keeps the threads unordered.
};

void run_share(void* start) {
  __tsan_acquire(start);
  Region& region = *static_cast<Region*>(start);
  region.body(region.data);
  __tsan_release(&region.end);
}

}  // namespace

extern "C" void GOMP_parallel(Body body, void* data, unsigned threads, unsigned flags) {
  static const auto run = reinterpret_cast<decltype(&GOMP_parallel)>(dlsym(RTLD_NEXT, "GOMP_parallel"));
  Region region{body, data};
  __tsan_release(&region);
  run(run_share, &region, threads, flags);
  __tsan_acquire(&region.end);
}
