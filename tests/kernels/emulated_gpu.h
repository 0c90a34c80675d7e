#pragma once

#include <vector>

#include "fullbore/kernels/cuda/back_end.h"
#include "kernels/emulated_teams.h"

namespace fullbore::kernels::cuda {

// The CUDA back end on tensors of the CPU. All of it runs but launch.cu and with_nvcc.cpp. The operators that
// ATen has only for CUDA have stand-ins, which keep to their conventions and refuse what they refuse.
const BackEnd& emulated();

// The number of sequences in each call that flash attention's stand-in has had since the last time.
std::vector<int64_t> take_flash_calls();

}  // namespace fullbore::kernels::cuda
