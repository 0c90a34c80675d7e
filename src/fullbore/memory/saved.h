#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <utility>

#include "fullbore/memory/tier.h"

namespace fullbore {

// A tensor that one pass keeps for a later one. Layers hold these handles and never the tensors, so what
// waits between passes is known in one place, and can wait elsewhere.
class Saved {
 public:
  Saved() = default;

  // Undefined for a default handle. See Swappable for the others.
  at::Tensor get() const;
  std::pair<at::Tensor, Event> get_later() const;
  // A tensor that is not on the tier's device stays where it is.
  void swap_out(Tier& tier) const;
  void swap_in() const;

 private:
  friend class SavedTensors;
  struct Entry;

  std::shared_ptr<Entry> entry_;
  at::DimVector sizes_;
};

// All that a rank has saved. It outlives its handles, and one thread uses it.
class SavedTensors {
 public:
  // The tensor is contiguous, or undefined. Saving the same memory twice counts it once.
  Saved save(const at::Tensor& tensor);

  // Wherever they are.
  int64_t bytes() const { return bytes_; }

 private:
  friend struct Saved::Entry;

  std::unordered_multimap<const void*, Saved::Entry*> entries_;  // Those that are not swapped out.
  int64_t bytes_ = 0;
};

}  // namespace fullbore
