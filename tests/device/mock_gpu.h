#pragma once

#include <c10/core/Device.h>

#include <string>
#include <vector>

// A device that is no CPU to torch or to the engine, though the CPU does its arithmetic, at once. Like a GPU,
// it refuses an operator on tensors of both, and the host crashes if it follows one of its pointers.
namespace fullbore::testing {

// The first call makes it the accelerator of this process, for good.
c10::Device mock_gpu();

// Each time since the last call that a GPU would have made the host wait, as in "read Long[1, 4]".
std::vector<std::string> take_host_waits();

}  // namespace fullbore::testing
