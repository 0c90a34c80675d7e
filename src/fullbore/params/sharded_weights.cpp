#include "fullbore/params/sharded_weights.h"

#include <ATen/ops/zeros.h>

#include <utility>

namespace fullbore {

ShardedWeights::ShardedWeights(const Unit& unit, const Owners& owners, const Runtime& runtime)
    : unit_(unit),
      owners_(owners),
      runtime_(runtime),
      settled_(at::zeros({owners.working(unit).size()}, runtime.options(runtime.dtype))) {}

void ShardedWeights::gather(Stream& stream) {
  if (users_++ > 0) return;
  const bool crosses = std::exchange(stale_, false) && owners_.across().size() > 1;
  const bool is_part = owners_.within().size() > 1;
  whole_ = is_part ? runtime_.pool.empty({unit_.extent().size()}, runtime_.dtype) : working(published_);
  if (!crosses && !is_part) return;
  arrived_ = stream.enqueue([&owners = owners_, crosses, part = working(published_), whole = whole_] {
    if (crosses) owners.across().all_gather(owners.across().own_part(part), part);
    owners.within().all_gather(part, whole);
  });
}

void ShardedWeights::bind() const {
  arrived_.wait();
  unit_.bind_weights(whole_);
}

void ShardedWeights::release() {
  if (--users_ > 0) return;
  std::exchange(arrived_, {}).wait();  // It may never have been used.
  whole_.reset();
  unit_.bind_weights({});
}

void ShardedWeights::prepare_previews() {
  if (!preview_.defined()) preview_ = settled_.new_zeros(settled_.sizes());
}

at::Tensor ShardedWeights::at(const Extent& elements, Version version) const {
  return elements.in(working(version), owners_.working(unit_));
}

void ShardedWeights::publish(Version version) {
  published_ = version;
  stale_ = true;
}

}  // namespace fullbore
