#pragma once

#include <ATen/Parallel.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace fullbore {

// What a rank computes on. torch keeps both for each thread.
struct Processor {
  at::Device device;
  int threads;

  void use_on_this_thread() const {
    at::internal::lazy_init_num_threads();  // Which would otherwise undo the next line later.
    at::set_num_threads(threads);
    if (device.has_index()) c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
  }
};

}  // namespace fullbore
