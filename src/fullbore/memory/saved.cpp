#include "fullbore/memory/saved.h"

#include <optional>
#include <unordered_map>

namespace fullbore {

struct Saved::Ledger {
  std::unordered_multimap<const void*, Entry*> entries;  // Those that are not swapped out.
  int64_t bytes = 0;
};

struct Saved::Entry : std::enable_shared_from_this<Entry> {
  // Detached, or a node that saves its own output would keep itself alive.
  Entry(std::shared_ptr<Ledger> owner, const at::Tensor& saved)
      : ledger(std::move(owner)),
        tensor(saved.detach()),
        device(saved.device()),
        type(saved.scalar_type()),
        bytes(static_cast<int64_t>(saved.nbytes())) {
    ledger->bytes += bytes;
    list(saved);
  }

  ~Entry() {
    unlist();
    ledger->bytes -= bytes;
  }

  void list(const at::Tensor& resident) {
    if (address) return;
    address = resident.const_data_ptr();
    ledger->entries.emplace(*address, this);
  }

  void unlist() {
    if (!address) return;
    auto place = ledger->entries.equal_range(*address).first;
    while (place->second != this) ++place;
    ledger->entries.erase(place);
    address.reset();
  }

  std::shared_ptr<Ledger> ledger;
  Swappable tensor;
  at::Device device;
  at::ScalarType type;
  int64_t bytes;
  std::optional<const void*> address;  // Under which the ledger lists it.
};

at::Tensor Saved::get() const {
  if (!entry_) return {};
  const at::Tensor& tensor = entry_->tensor.get();
  entry_->list(tensor);
  return tensor.view(sizes_);
}

std::pair<at::Tensor, Event> Saved::get_later() const {
  const auto [tensor, ready] = entry_->tensor.get_later();
  return {tensor.view(sizes_), ready};
}

void Saved::swap_out(Tier& tier) const {
  if (!entry_ || entry_->device.type() != tier.device().type()) return;
  entry_->unlist();
  entry_->tensor.swap_out(tier);
}

void Saved::swap_in() const {
  if (entry_) entry_->tensor.swap_in();
}

SavedTensors::SavedTensors() : ledger_(std::make_shared<Saved::Ledger>()) {}

int64_t SavedTensors::bytes() const { return ledger_->bytes; }

Saved SavedTensors::save(const at::Tensor& tensor) {
  Saved saved;
  if (!tensor.defined()) return saved;
  saved.sizes_ = at::DimVector(tensor.sizes());
  for (auto [place, end] = ledger_->entries.equal_range(tensor.const_data_ptr()); place != end; ++place) {
    Saved::Entry& held = *place->second;
    if (held.bytes == static_cast<int64_t>(tensor.nbytes()) && held.type == tensor.scalar_type()) {
      saved.entry_ = held.shared_from_this();
      return saved;
    }
  }
  saved.entry_ = std::make_shared<Saved::Entry>(ledger_, tensor);
  return saved;
}

}  // namespace fullbore
