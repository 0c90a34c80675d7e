#include "fullbore/params/held_unit.h"

#include <algorithm>
#include <utility>

namespace fullbore {
namespace {

void cut_into_pieces(const Slot& slot, const Extent& run, bool primary, std::vector<Piece>& pieces) {
  for (int64_t first = run.begin; first < run.end; first += Piece::kMaxSize) {
    const Extent padded{first, std::min(first + Piece::kMaxSize, run.end)};
    const Extent used = padded & slot.elements;
    const int64_t origin = slot.elements.begin;
    pieces.push_back({slot.parameter, padded, {used.begin - origin, used.end - origin}, primary});
  }
}

}  // namespace

HeldUnit::HeldUnit(const std::vector<Parameter*>& parameters, bool tables, const Owners& owners,
                   Copies copies, bool first_copy, const Runtime& runtime, Stream& reductions)
    : unit(parameters, owners.count(), tables), weights(unit, owners, runtime) {
  if (parameters.front()->trainable()) gradient.emplace(unit, owners, std::move(copies), runtime, reductions);
  const Extent state = owners.state(unit);
  const Extent shard = owners.shard(unit);
  for (const Slot& slot : unit.slots()) {
    cut_into_pieces(slot, slot.padded & Extent{state.begin, shard.begin}, /*primary=*/false, pieces);
    cut_into_pieces(slot, slot.padded & shard, first_copy, pieces);
    cut_into_pieces(slot, slot.padded & Extent{shard.end, state.end}, /*primary=*/false, pieces);
  }
}

}  // namespace fullbore
