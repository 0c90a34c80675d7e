#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <memory>

namespace fullbore {

// The end of a task on a stream. A default event has already happened.
class Event {
 public:
  // Orders what the caller does next after the task, and throws what the task threw. On a CPU this waits for
  // the task; on a GPU it waits until the task's work is queued, and makes the caller's device stream wait
  // for that.
  void wait() const;

  // Whether wait() would return at once.
  bool ready() const;

 private:
  friend class Stream;
  struct State;

  std::shared_ptr<State> state_;
};

// Runs tasks in order, beside the thread that computes. It is a worker thread on every device, because a task
// may have to wait on the host, as for a shape. On a GPU that thread queues its work on a device stream of
// its own.
class Stream {
 public:
  // Each task is held back by a random time up to `max_delay`, so that a missing wait shows in a test.
  explicit Stream(at::Device device, std::chrono::microseconds max_delay = {});
  // Waits for the running task and drops the others, whose events then throw.
  ~Stream();

  // The task runs after all that the caller has done so far. What it captures is released before its event
  // happens. Once a task has thrown, the later ones do not run and their events throw the same. Tasks record
  // no gradients.
  Event enqueue(std::function<void()> task);

 private:
  struct Worker;

  std::unique_ptr<Worker> worker_;
};

// Tells a GPU's allocator that the calling thread's stream uses a tensor that another stream allocated.
void claim(const at::Tensor& tensor);

// A host tensor on the device. The copy does not wait for the work that a GPU has queued.
at::Tensor upload(const at::Tensor& tensor, at::Device device);

// Waits until the device has done all that the calling thread has queued.
void synchronize(at::Device device);

}  // namespace fullbore
