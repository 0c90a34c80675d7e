#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "fullbore/comm/group.h"

namespace fullbore {

// A group over Gloo, NCCL or our shared memory. `reachable` is where the back end wants its tensors. `name`
// and `ranks`, as given to World::connect, let an error speak of the job's ranks and not of places in the
// group.
Group make_group(c10::intrusive_ptr<c10d::Backend> backend, at::Device reachable, std::string name = {},
                 std::vector<int> ranks = {});

// Makes the calls of any back end block, fail and abort alike.
struct Group::Connection {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;
  using Time = std::chrono::steady_clock::time_point;

  Connection(c10::intrusive_ptr<c10d::Backend> backend, at::Device reachable, std::string name,
             std::vector<int> ranks);

  c10d::Backend& backend() const { return *backend_; }
  at::Device reachable() const { return reachable_; }

  // Starts an operation and waits for it. A collective has no `peer`.
  void call(const char* operation, std::optional<int> peer, const std::function<Work()>& start);

  void abort();
  // When abort() was first called on this rank.
  std::optional<Time> aborted_at() const;

 private:
  struct Waiter;

  // False if the wait was aborted.
  bool finish_transfer(const Work& work);
  bool finish_collective(const Work& work);

  c10::intrusive_ptr<c10d::Backend> backend_;
  at::Device reachable_;
  std::string name_;
  std::vector<int> ranks_;
  std::shared_ptr<Waiter> waiter_;
};

}  // namespace fullbore
