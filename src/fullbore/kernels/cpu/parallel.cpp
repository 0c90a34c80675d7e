#include "fullbore/kernels/cpu/parallel.h"

#include <ATen/Parallel.h>

namespace fullbore::kernels::cpu {

int thread_count() { return at::get_num_threads(); }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  at::parallel_for(0, count, grain, body);
}

}  // namespace fullbore::kernels::cpu
