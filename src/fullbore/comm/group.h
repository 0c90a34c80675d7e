#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace fullbore {

// Some ranks that talk to each other, over any c10d back end. Calls block (on a GPU: are queued on the
// calling thread's stream), match in order, and come from one thread at a time; run them on a Stream to
// overlap them. Tensors are contiguous, and may be on any device: those that the back end cannot reach are
// copied. A failure of the transport is a RunError.
class Group {
 public:
  struct Connection;  // See backend.h.

  Group() = default;  // Of one rank.
  explicit Group(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  int rank() const;
  int size() const;

  // Sums in place.
  void all_reduce(const at::Tensor& tensor) const;
  // Every rank's tensor, stacked in rank order.
  at::Tensor all_gather(const at::Tensor& tensor) const;
  void barrier() const;

  // A send may block until its receive is posted.
  void send(const at::Tensor& tensor, int to) const;
  void receive(const at::Tensor& tensor, int from) const;

  // Makes calls that wait, now or later, throw. Any thread may call it.
  void abort() const;

 private:
  std::shared_ptr<Connection> connection_;
};

// This rank's place in the job, and how it gets its groups.
struct World {
  int rank = 0;
  int size = 1;
  // Called by every rank in `ranks` (two or more, whose order gives their ranks in the group), with a name
  // that no other group of the job has. It may block until all have called, so ranks connect in one common
  // order.
  std::function<Group(const std::string& name, const std::vector<int>& ranks)> connect;
};

}  // namespace fullbore
