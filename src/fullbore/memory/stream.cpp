#include "fullbore/memory/stream.h"

#include <ATen/Parallel.h>
#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <random>
#include <thread>

#include "fullbore/base/error.h"

// From OpenMP's runtime, which torch has loaded. at::set_num_threads would also change other threads'
// default.
extern "C" void omp_set_num_threads(int threads);

namespace fullbore {
namespace {

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// A point in the calling thread's device stream. A CPU has no such stream, and nothing to mark.
class Mark {
 public:
  Mark() = default;

  explicit Mark(at::Device device) {
    if (device.is_cpu()) return;
    event_.emplace(device.type());
    event_->record(current_stream(device));
  }

  // Makes the calling thread's device stream wait until that point is passed.
  void follow() const {
    if (event_) event_->block(current_stream(event_->device()));
  }

 private:
  std::optional<c10::Event> event_;
};

}  // namespace

struct Event::State {
  void settle(Mark task_end, std::exception_ptr task_error) {
    {
      const std::scoped_lock lock(mutex);
      end = std::move(task_end);
      error = std::move(task_error);
      happened = true;
    }
    settled.notify_all();
  }

  std::mutex mutex;
  std::condition_variable settled;
  bool happened = false;
  Mark end;
  std::exception_ptr error;
};

void Event::wait() const {
  if (!state_) return;
  std::unique_lock lock(state_->mutex);
  state_->settled.wait(lock, [&] { return state_->happened; });
  if (state_->error) std::rethrow_exception(state_->error);
  state_->end.follow();
}

bool Event::ready() const {
  if (!state_) return true;
  const std::scoped_lock lock(state_->mutex);
  return state_->happened;
}

struct Stream::Worker {
  struct Job {
    std::function<void()> task;
    Mark start;
    std::shared_ptr<Event::State> event;
  };

  Worker(at::Device device, std::chrono::microseconds max_delay) : device(device), max_delay(max_delay) {
    if (!device.is_cpu()) {
      this->device =
          current_stream(device).device();  // With its index, which a new thread would not inherit.
      device_stream = c10::impl::VirtualGuardImpl(device.type()).getNewStream(this->device);
    }
    thread = std::thread([this] { serve(); });
  }

  void serve() {
    const c10::OptionalStreamGuard on_own_stream(device_stream);
    const c10::AutoGradMode no_graph(false);
    // A second team of threads would fight the computing one for its cores.
    at::internal::lazy_init_num_threads();
    omp_set_num_threads(1);
    while (std::optional<Job> job = next()) {
      Mark end = failure ? Mark() : run(*job);
      job->task = nullptr;
      job->event->settle(std::move(end), failure);
    }
  }

  // Nothing, once the stream is closed and drained.
  std::optional<Job> next() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return closed || !jobs.empty(); });
    if (jobs.empty()) return std::nullopt;
    if (max_delay.count() > 0) {
      const std::chrono::microseconds delay(
          std::uniform_int_distribution<int64_t>(0, max_delay.count())(random));
      changed.wait_for(lock, delay, [&] { return closed; });
    }
    if (closed && !failure)
      failure = std::make_exception_ptr(RunError("The stream was closed before the task ran."));
    Job job = std::move(jobs.front());
    jobs.pop_front();
    return job;
  }

  Mark run(const Job& job) {
    try {
      job.start.follow();
      job.task();
      return Mark(device);
    } catch (...) {
      failure = std::current_exception();
      return {};
    }
  }

  at::Device device;
  std::optional<c10::Stream> device_stream;
  std::chrono::microseconds max_delay;

  // The worker thread's own.
  std::minstd_rand random{std::random_device()()};
  std::exception_ptr failure;

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Job> jobs;
  bool closed = false;

  std::thread thread;
};

Stream::Stream(at::Device device, std::chrono::microseconds max_delay)
    : worker_(std::make_unique<Worker>(device, max_delay)) {}

Stream::~Stream() {
  {
    const std::scoped_lock lock(worker_->mutex);
    worker_->closed = true;
  }
  worker_->changed.notify_one();
  worker_->thread.join();
}

Event Stream::enqueue(std::function<void()> task) {
  Event event;
  event.state_ = std::make_shared<Event::State>();
  Worker::Job job{std::move(task), Mark(worker_->device), event.state_};
  {
    const std::scoped_lock lock(worker_->mutex);
    worker_->jobs.push_back(std::move(job));
  }
  worker_->changed.notify_one();
  return event;
}

void claim(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return;
  c10::impl::VirtualGuardImpl(tensor.device().type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), current_stream(tensor.device()));
}

at::Tensor upload(const at::Tensor& tensor, at::Device device) {
  if (device.is_cpu() || !tensor.is_cpu()) return tensor;
  return tensor.pin_memory().to(device, tensor.scalar_type(), /*non_blocking=*/true);
}

void synchronize(at::Device device) {
  if (!device.is_cpu()) current_stream(device).synchronize();
}

}  // namespace fullbore
