#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace fullbore {

// Our own back end, for processes or threads on one host. Every rank calls this with a store that is the
// group's alone, and it returns once all have. Calls take CPU tensors and have finished when they return. A
// wait ends with a RunError that names the peer after `timeout`, when any rank aborts, and when the peer has
// died or left.
//
// A send of a few megabytes needs no help from its receiver. With `strict` it waits until its receive is
// posted, as NCCL's may, so that a test shows an order that would hang there.
c10::intrusive_ptr<c10d::Backend> connect_shared_memory(const c10::intrusive_ptr<c10d::Store>& store,
                                                        int rank, int size, std::chrono::milliseconds timeout,
                                                        bool strict = false);

}  // namespace fullbore
