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

  // Of the equal parts into which the ranks divide a tensor's first dimension.
  at::Tensor own_part(const at::Tensor& whole) const;

  // Sums in place.
  void all_reduce(const at::Tensor& tensor) const;
  // Every rank's tensor, stacked in rank order.
  at::Tensor all_gather(const at::Tensor& tensor) const;
  // The same into `whole`, of which `own` may be this rank's part.
  void all_gather(const at::Tensor& own, const at::Tensor& whole) const;
  // Sums `whole`, but leaves each rank only its own part of the sum, which it returns. The rest is spoilt.
  at::Tensor reduce_scatter(const at::Tensor& whole) const;
  // Each rank gets so many of the rows of `sent`, in rank order, and gives so many of `received`.
  void all_to_all(const at::Tensor& sent, const std::vector<int64_t>& sent_rows, const at::Tensor& received,
                  const std::vector<int64_t>& received_rows) const;
  // An all-to-all of equally many numbers for each rank, such as the rows that the next one will send it.
  std::vector<int64_t> exchange_counts(std::vector<int64_t> counts) const;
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
