#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <memory>
#include <utility>

#include "fullbore/memory/pool.h"
#include "fullbore/memory/scratch_file.h"
#include "fullbore/memory/stream.h"

namespace fullbore {

// The memory below a device's: pinned host memory for a GPU, and a file for a CPU. It has a stream each way.
// One thread uses it, through Swappable.
class Tier {
 public:
  // A tensor holds its memory until it is stored, so a tier that falls behind must hold the device up.
  static constexpr int64_t kMaxBacklogBytes = 64 << 20;

  // A CPU's file is made in `folder`.
  Tier(Pool pool, const std::filesystem::path& folder, std::chrono::microseconds max_delay = {});

  at::Device device() const { return pool_.device(); }

 private:
  friend class Swappable;
  struct Copy;

  // Copies the tensor once the event has happened.
  std::shared_ptr<Copy> store(at::Tensor tensor, Event ready);
  std::pair<at::Tensor, Event> load(std::shared_ptr<Copy> copy);
  void limit_backlog();

  Pool pool_;
  std::shared_ptr<ScratchFile> file_;
  std::deque<std::pair<Event, int64_t>> backlog_;  // The stores under way, and their bytes.
  int64_t backlog_bytes_ = 0;
  Stream stores_;
  Stream loads_;
};

// A contiguous tensor that may be on a tier between its uses, and that streams may work on in turn. It orders
// all of that. One thread uses it.
class Swappable {
 public:
  Swappable() = default;
  explicit Swappable(at::Tensor tensor) : tensor_(std::move(tensor)) {}

  bool empty() const { return !tensor_.defined() && !copy_; }

  // These return at once, and do nothing where the tensor already is, or where there is none.
  void swap_out(Tier& tier);
  void swap_in();
  // Undoes a swap_in() without a copy, for a tensor that has only been read since.
  void put_back();

  // Waits until the caller may use the tensor.
  const at::Tensor& get();
  // The same without the wait: the tensor, and the event after which another stream may read it.
  std::pair<at::Tensor, Event> get_later();
  // Has a stream work on the tensor, after all earlier uses and before all later ones.
  Event use_on(Stream& stream, std::function<void(const at::Tensor&)> task);

 private:
  at::Tensor tensor_;  // Unless it is away.
  Event ready_;
  std::shared_ptr<Tier::Copy> copy_;
};

}  // namespace fullbore
