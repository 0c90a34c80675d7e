#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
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
  struct Ledger;

  std::shared_ptr<Entry> entry_;
  at::DimVector sizes_;
};

// All that a rank has saved. One thread uses it. A handle may outlive it, as in a piece of a graph that a
// user's module has kept.
class SavedTensors {
 public:
  SavedTensors();

  // The tensor is contiguous, or undefined. Saving the same memory twice counts it once.
  Saved save(const at::Tensor& tensor);

  // Wherever they are.
  int64_t bytes() const;

 private:
  std::shared_ptr<Saved::Ledger> ledger_;
};

}  // namespace fullbore
