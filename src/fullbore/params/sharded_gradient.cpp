#include "fullbore/params/sharded_gradient.h"

#include <utility>

namespace fullbore {

ShardedGradient::ShardedGradient(const Unit& unit, const Owners& owners, Copies copies,
                                 const Runtime& runtime, Stream& reductions)
    : unit_(unit),
      owners_(owners),
      copies_(std::move(copies)),
      runtime_(runtime),
      reductions_(reductions),
      kept_(owners.gradient(unit)),
      shard_(owners.shard(unit)),
      row_sums_(unit.slots().size()),
      tie_(copies_.pipeline.size() > 1 ? std::make_unique<Stream>(runtime.device, runtime.max_delay)
                                       : nullptr) {}

void ShardedGradient::bind() {
  if (accumulator_.empty())
    accumulator_ = Swappable(runtime_.pool.empty({unit_.extent().size()}, at::kFloat));
  unit_.bind_gradient(accumulator_.get());
}

std::optional<Event> ShardedGradient::reduce() {
  if (accumulator_.empty()) return std::nullopt;
  const at::Tensor terms = std::exchange(accumulator_, {}).get();
  unit_.seal_gradient(terms);

  const bool adds = !sum_.empty();
  const bool in_place = !adds && kept_ == unit_.extent();
  if (!adds) sum_ = Swappable(in_place ? terms : runtime_.pool.empty({kept_.size()}, at::kFloat));
  const Event reduced = sum_.use_on(reductions_, [this, terms, adds](const at::Tensor& sum) {
    claim(terms);
    owners_.reduce(terms, shard_.in(sum, kept_), adds);
  });
  return in_place ? std::nullopt : std::optional(reduced);
}

void ShardedGradient::reduce_rows() {
  reductions_.enqueue([this, rows = unit_.take_rows()] {
    for (size_t slot = 0; slot < rows.size(); ++slot)
      owners_.reduce_rows(runtime_, unit_, unit_.slots()[slot], rows[slot], row_sums_[slot]);
  });
}

void ShardedGradient::complete() {
  const bool blank = sum_.empty();
  if (blank) sum_ = Swappable(runtime_.pool.empty({kept_.size()}, at::kFloat));
  completed_ = sum_.use_on(reductions_, [this, blank](const at::Tensor& sum) {
    if (blank) shard_.in(sum, kept_).zero_();
    for (size_t slot = 0; slot < row_sums_.size(); ++slot) {
      const Extent& table = unit_.slots()[slot].elements;
      const Extent own = table & shard_;
      const RowGradient rows = std::exchange(row_sums_[slot], {});
      if (!own.empty())
        rows.add_to(runtime_, own.in(sum, kept_), {own.begin - table.begin, own.end - table.begin});
    }
    copies_.tensor.all_reduce(shard_.in(sum, kept_));
    owners_.share_gradient(sum);
  });
  if (!tie_) return;
  awaits_tie_ = true;
  completed_ = sum_.use_on(*tie_, [this](const at::Tensor& sum) {
    copies_.pipeline.all_reduce(owners_.state(unit_).in(sum, kept_));
  });
}

void ShardedGradient::swap_in() {
  accumulator_.swap_in();
  sum_.swap_in();
}

void ShardedGradient::swap_out() {
  // The tier would wait for the tie with it, and hold up the passes that the other ranks need to get there.
  if (!runtime_.offload.gradients || awaits_tie_) return;
  accumulator_.swap_out(*runtime_.tier);
  sum_.swap_out(*runtime_.tier);
}

void ShardedGradient::wait() {
  completed_.wait();
  awaits_tie_ = false;
  swap_out();
}

at::Tensor ShardedGradient::at(const Extent& elements) { return elements.in(sum_.get(), kept_); }

}  // namespace fullbore
