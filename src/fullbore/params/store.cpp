#include "fullbore/params/store.h"

#include <map>
#include <set>

#include "fullbore/base/text.h"

namespace fullbore {
namespace {

struct UnitKey {
  std::vector<int> blocks;
  bool frozen;

  auto operator<=>(const UnitKey&) const = default;
};

// In an order that all ranks agree on.
std::map<UnitKey, std::vector<Parameter*>> group_into_units(const std::vector<BlockParameters>& blocks) {
  std::vector<Parameter*> parameters;
  std::unordered_map<Parameter*, std::vector<int>> users;
  for (int block = 0; block < std::ssize(blocks); ++block) {
    for (Parameter* parameter : blocks[block].parameters) {
      if (!users.contains(parameter)) parameters.push_back(parameter);
      users[parameter].push_back(block);
    }
  }
  std::map<UnitKey, std::vector<Parameter*>> units;
  for (Parameter* parameter : parameters)
    units[{users[parameter], parameter->spec().frozen}].push_back(parameter);
  return units;
}

}  // namespace

ParameterStore::ParameterStore(const std::vector<BlockParameters>& blocks, const Runtime& runtime, Mesh& mesh)
    : runtime_(runtime),
      replicas_(mesh.connect_replicas("gradients")),
      reductions_(runtime.device, runtime.max_delay) {
  for (const auto& [key, parameters] : group_into_units(blocks)) {
    std::set<int> holders;
    for (const int block : key.blocks) holders.insert(blocks[block].pipeline_rank);
    for (const Parameter* parameter : parameters) homes_[parameter] = *holders.begin();
    if (!holders.contains(mesh.pipeline_rank())) continue;

    Group copies = mesh.connect_pipeline(cat("copies of ", parameters.front()->spec().name),
                                         {holders.begin(), holders.end()});
    held_.push_back({Unit(parameters, key.blocks.size() > 1, runtime.options(runtime.dtype)), key.blocks,
                     std::move(copies)});
  }
}

std::vector<Unit*> ParameterStore::units() {
  std::vector<Unit*> units;
  units.reserve(held_.size());
  for (Held& held : held_) units.push_back(&held.unit);
  return units;
}

int64_t ParameterStore::tied_row_bytes() const {
  int64_t bytes = 0;
  for (const Held& held : held_) bytes += held.unit.row_bytes();
  return bytes;
}

void ParameterStore::reduce(int block) {
  for (const Held& held : held_) {
    if (held.unit.trainable() && !held.tied() && held.blocks.front() == block) sum_over_replicas(held.unit);
  }
}

void ParameterStore::finish_gradients() {
  for (Held& held : held_) {
    if (!held.unit.trainable() || !held.tied()) continue;
    // Within the replica first, as a single pipeline rank would.
    held.unit.flush_rows(runtime_.kernels);
    held.copies.all_reduce(held.unit.gradient());
    sum_over_replicas(held.unit);
  }
  last_reduction_.wait();
}

void ParameterStore::sum_over_replicas(const Unit& unit) {
  if (replicas_.size() == 1) return;
  // No mean: the loss is already divided by the tokens of the whole step.
  last_reduction_ =
      reductions_.enqueue([this, gradient = unit.gradient()] { replicas_.all_reduce(gradient); });
}

void ParameterStore::measure_gradients(const kernels::GradientTally& tally) const {
  int64_t padding = 0;
  for (const Held& held : held_) {
    if (!held.unit.trainable()) continue;
    // Copies and replicas all have the same gradient, so each takes a part of its tiles.
    const int64_t parts = int64_t{held.copies.size()} * replicas_.size();
    const int64_t part = int64_t{held.copies.rank()} * replicas_.size() + replicas_.rank();
    const int64_t tiles = held.unit.gradient().numel() / kernels::kTile;
    const auto border = [&](int64_t index) { return tiles * index / parts * kernels::kTile; };
    runtime_.optimizer_kernels.measure(held.unit.gradient().slice(0, border(part), border(part + 1)), tally);
    if (part == 0) padding += held.unit.padding();
  }
  tally.zeros.sub_(padding);
}

}  // namespace fullbore
