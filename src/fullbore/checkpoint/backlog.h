#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <utility>

#include "fullbore/base/error.h"
#include "fullbore/optim/plain_state.h"

namespace fullbore {

// The states that wait to be written, between the thread that fetches them and the one that writes.
class Backlog {
 public:
  explicit Backlog(int64_t most_bytes) : most_bytes_(most_bytes) {}

  // Waits for room. A state that is larger than the bound has room when it is alone.
  void push(PlainState state) {
    std::unique_lock lock(mutex_);
    const int64_t bytes = bytes_in(state);
    changed_.wait(lock, [&] { return closed_ || states_.empty() || bytes_ + bytes <= most_bytes_; });
    if (closed_) return;
    bytes_ += bytes;
    states_.push_back(std::move(state));
    changed_.notify_all();
  }

  PlainState pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || !states_.empty(); });
    if (closed_) throw RunError("A rank could not read its own state.");
    PlainState state = std::move(states_.front());
    states_.pop_front();
    bytes_ -= bytes_in(state);
    changed_.notify_all();
    return state;
  }

  // For the side that gives up. It drops what waits, and what is pushed later.
  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    states_.clear();
    changed_.notify_all();
  }

 private:
  static int64_t bytes_in(const PlainState& state) {
    int64_t bytes = 0;
    for (const at::Tensor& tensor :
         {state.master, state.first.values, state.first.scales, state.second.values, state.second.scales}) {
      if (tensor.defined()) bytes += static_cast<int64_t>(tensor.nbytes());
    }
    return bytes;
  }

  int64_t most_bytes_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<PlainState> states_;
  int64_t bytes_ = 0;
  bool closed_ = false;
};

}  // namespace fullbore
