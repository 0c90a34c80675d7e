#pragma once

namespace fullbore::kernels::cuda {

// Runs a kernel of catalog.h on the calling thread, team by team and lane by lane.
template <class Kernel>
void emulate(const Kernel& kernel);

// While one lives, teams and lanes take their turns last to first. That changes the result of a kernel that
// counts on an order which a GPU does not keep.
struct InReverse {
  InReverse();
  InReverse(const InReverse&) = delete;
  InReverse& operator=(const InReverse&) = delete;
  ~InReverse();
};

}  // namespace fullbore::kernels::cuda
