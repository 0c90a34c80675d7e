#include "fullbore/memory/saved.h"

namespace fullbore {

struct Saved::Entry : std::enable_shared_from_this<Entry> {
  // Detached, or a node that saves its own output would keep itself alive.
  Entry(SavedTensors& owner, const at::Tensor& saved) : owner(owner), tensor(saved.detach()) {
    owner.entries_.emplace(tensor.const_data_ptr(), this);
    owner.bytes_ += static_cast<int64_t>(tensor.nbytes());
  }

  ~Entry() {
    auto place = owner.entries_.equal_range(tensor.const_data_ptr()).first;
    while (place->second != this) ++place;
    owner.entries_.erase(place);
    owner.bytes_ -= static_cast<int64_t>(tensor.nbytes());
  }

  SavedTensors& owner;
  at::Tensor tensor;
};

at::Tensor Saved::get() const { return entry_ ? entry_->tensor.view(sizes_) : at::Tensor(); }

Saved SavedTensors::save(const at::Tensor& tensor) {
  Saved saved;
  if (!tensor.defined()) return saved;
  saved.sizes_ = at::DimVector(tensor.sizes());
  for (auto [place, end] = entries_.equal_range(tensor.const_data_ptr()); place != end; ++place) {
    const at::Tensor& held = place->second->tensor;
    if (held.numel() == tensor.numel() && held.dtype() == tensor.dtype()) {
      saved.entry_ = place->second->shared_from_this();
      return saved;
    }
  }
  saved.entry_ = std::make_shared<Saved::Entry>(*this, tensor);
  return saved;
}

}  // namespace fullbore
