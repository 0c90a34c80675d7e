#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

namespace fullbore {

// Where an engine's short-lived tensors come from. On a CPU it keeps freed buffers, since the system takes
// large ones back and faults them in again page by page; a GPU's allocator does that by itself. Any thread
// may use it, and a tensor may outlive it.
class Pool {
 public:
  // With `poison`, a buffer is filled with NaNs when it is handed out and, on a CPU, when it is freed, so
  // that a read of either shows in a test.
  explicit Pool(at::Device device, bool poison = false);

  at::Device device() const { return device_; }

  at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type) const;
  at::Tensor empty_like(const at::Tensor& tensor) const {
    return empty(tensor.sizes(), tensor.scalar_type());
  }

  // Gives back the buffers that nobody took since the last call, so that changing shapes do not pile up.
  void trim() const;

  // How often the pool had to ask the system for a CPU buffer.
  int64_t system_allocations() const;
  // Of its CPU tensors that are alive, and the most that ever were at once.
  int64_t live_bytes() const;
  int64_t peak_bytes() const;

 private:
  struct Buffers;

  at::Device device_;
  std::shared_ptr<Buffers> buffers_;
};

}  // namespace fullbore
