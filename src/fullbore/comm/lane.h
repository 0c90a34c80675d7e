#pragma once

#include <atomic>
#include <chrono>
#include <functional>

#include "fullbore/comm/group.h"
#include "fullbore/memory/stream.h"

namespace fullbore {

// A group with a stream of its own, for collectives that run behind a layer's products.
class Lane {
 public:
  // On a GPU these are the host's times, and say little.
  struct Seconds {
    double busy = 0;
    double exposed = 0;  // In which the computing thread waited.
  };

  // `latency` holds every task back, to emulate a slower link.
  Lane(Group group, at::Device device, std::chrono::microseconds max_delay = {},
       std::chrono::microseconds latency = {})
      : group_(std::move(group)), latency_(latency), stream_(device, max_delay) {}

  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }

  // The collective also runs after the event.
  Event start(std::function<void(const Group&)> collective, Event after = {});
  void wait(const Event& event);

  // Since the last call.
  Seconds take_seconds();

 private:
  Group group_;
  std::chrono::microseconds latency_;
  std::atomic<double> busy_ = 0;
  double exposed_ = 0;
  Stream stream_;
};

}  // namespace fullbore
