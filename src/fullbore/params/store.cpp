#include "fullbore/params/store.h"

#include <numeric>
#include <set>
#include <unordered_map>

#include "fullbore/base/clock.h"
#include "fullbore/base/text.h"

namespace fullbore {

// What the parameters of one unit have in common. All ranks come to the same kinds, in the same order.
struct ParameterStore::Kind {
  std::vector<std::pair<int, bool>> users;  // Each block, and whether it only looks rows up.
  bool frozen;
  int sharers;
  bool partial;
  int expert_rank;

  auto operator<=>(const Kind&) const = default;
};

namespace {

// The blocks whose full-size gradients may wait for their reduction, beside the one that is being written.
constexpr size_t kReductionsInFlight = 2;

int shard_group_size(const Sharding& sharding, const Layout& layout) {
  if (sharding.zero < 3) return 1;
  return sharding.shard_group > 0 ? sharding.shard_group : layout.dp;
}

}  // namespace

ParameterStore::ParameterStore(const std::vector<BlockParameters>& blocks, const Sharding& sharding,
                               const Runtime& runtime, Mesh& mesh)
    : runtime_(runtime),
      owners_("blocks", progression(0, mesh.layout.dp), shard_group_size(sharding, mesh.layout), sharding,
              mesh),
      uses_(blocks.size()),
      gathers_(runtime.device, runtime.max_delay),
      reductions_(runtime.device, runtime.max_delay) {
  const Layout& layout = mesh.layout;
  if (layout.ep > 1) {
    const int group_size = shard_group_size(sharding, layout);
    expert_owners_.emplace("experts", progression(mesh.expert_rank(), layout.dp / layout.ep, layout.ep),
                           group_size / std::gcd(group_size, layout.ep), sharding, mesh);
  }

  std::vector<Parameter*> parameters;
  std::unordered_map<Parameter*, decltype(Kind::users)> users;
  for (int block = 0; block < std::ssize(blocks); ++block) {
    for (const bool looks_up : {false, true}) {
      for (Parameter* parameter : looks_up ? blocks[block].uses.tables : blocks[block].uses.dense) {
        if (!users.contains(parameter)) parameters.push_back(parameter);
        users[parameter].emplace_back(block, looks_up);
      }
    }
  }
  std::map<Kind, std::vector<Parameter*>> kinds;
  for (Parameter* parameter : parameters) {
    const Division& division = parameter->spec().division;
    const int sharers = division.slice ? division.sharers : layout.tp;
    kinds[{.users = users[parameter],
           .frozen = parameter->spec().frozen,
           .sharers = sharers,
           .partial = division.partial && sharers > 1,
           .expert_rank = layout.ep > 1 ? division.expert_rank : -1}]
        .push_back(parameter);
  }
  for (const auto& [kind, members] : kinds) add_unit(kind, members, blocks, mesh);
}

void ParameterStore::add_unit(const Kind& kind, const std::vector<Parameter*>& parameters,
                              const std::vector<BlockParameters>& blocks, Mesh& mesh) {
  std::set<int> holders;
  bool tables = false;
  for (const auto& [block, looks_up] : kind.users) {
    holders.insert(blocks[block].pipeline_rank);
    tables = tables || looks_up;
  }
  const bool is_expert = kind.expert_rank >= 0;
  if (!holders.contains(mesh.pipeline_rank()) || (is_expert && kind.expert_rank != mesh.expert_rank()))
    return;

  const int first_sharer = mesh.tensor_rank() - mesh.tensor_rank() % kind.sharers;
  if (kind.partial && !sharers_.contains(kind.sharers))
    sharers_[kind.sharers] =
        mesh.connect_tensor(cat(kind.sharers, " sharers"), progression(first_sharer, kind.sharers));
  Copies copies{.tensor = kind.partial ? sharers_[kind.sharers] : Group(),
                .pipeline = mesh.connect_pipeline(cat("copies of ", parameters.front()->spec().name),
                                                  {holders.begin(), holders.end()})};
  const bool first_copy = mesh.tensor_rank() == first_sharer && copies.pipeline.rank() == 0;
  HeldUnit& held = units_.emplace_back(parameters, tables, is_expert ? expert_owners_.value() : owners_,
                                       std::move(copies), first_copy, runtime_, reductions_);
  for (const auto& [block, looks_up] : kind.users) {
    if (blocks[block].pipeline_rank != mesh.pipeline_rank()) continue;
    uses_[block].push_back({&held, looks_up});
    ++users_[&held];
  }
}

void ParameterStore::gather(int block) {
  for (const Use& use : uses_[block]) use.held->weights.gather(gathers_);
}

void ParameterStore::bind_weights(int block) {
  const Stopwatch waiting(seconds_waited_);
  for (const Use& use : uses_[block]) use.held->weights.bind();
}

void ParameterStore::release(int block) {
  for (const Use& use : uses_[block]) use.held->weights.release();
}

void ParameterStore::release_all() {
  for (HeldUnit& held : units_) {
    while (held.weights.is_gathered()) held.weights.release();
  }
}

template <class Visit>
void ParameterStore::for_gradients_of(int block, const Visit& visit) {
  for (const Use& use : uses_[block]) {
    if (auto& gradient = use.held->gradient) visit(*gradient, use);
  }
}

void ParameterStore::fetch_gradient(int block) {
  for_gradients_of(block, [](ShardedGradient& gradient, const Use& use) {
    if (!use.looks_up) gradient.swap_in();
  });
}

void ParameterStore::bind_gradient(int block) {
  const Stopwatch waiting(seconds_waited_);
  for_gradients_of(block, [](ShardedGradient& gradient, const Use& use) {
    if (!use.looks_up) gradient.bind();
  });
}

void ParameterStore::unbind_gradient(int block) {
  for_gradients_of(block, [](const ShardedGradient& gradient, const Use&) { gradient.unbind(); });
}

void ParameterStore::park_gradient(int block) {
  for_gradients_of(block, [](ShardedGradient& gradient, const Use&) { gradient.swap_out(); });
}

void ParameterStore::reduce(int block, bool last) {
  Event freed;  // The stream runs its tasks in order, so the last that frees anything stands for all.
  for_gradients_of(block, [&](ShardedGradient& gradient, const Use& use) {
    if (use.looks_up) {
      gradient.reduce_rows();
    } else {
      freed = gradient.reduce().value_or(freed);
    }
    if (last && ++finished_users_[use.held] == users_[use.held]) gradient.complete();
  });

  in_flight_.push_back(std::move(freed));
  if (in_flight_.size() <= kReductionsInFlight) return;
  const Stopwatch waiting(seconds_waited_);
  in_flight_.front().wait();
  in_flight_.pop_front();
}

void ParameterStore::finish_gradients() {
  const Stopwatch waiting(seconds_waited_);
  for (HeldUnit& held : units_) {
    if (held.gradient) held.gradient->wait();
  }
  finished_users_.clear();
  in_flight_.clear();
}

void ParameterStore::for_each_gradient(const std::function<void(HeldUnit&, ShardedGradient&)>& visit) {
  std::function<void()> visit_previous = [] {};
  for (HeldUnit& held : units_) {
    if (!held.gradient) continue;
    ShardedGradient& gradient = *held.gradient;
    gradient.swap_in();
    visit_previous();
    visit_previous = [&] {
      visit(held, gradient);
      gradient.put_back();
    };
  }
  visit_previous();
}

void ParameterStore::measure_gradients(const kernels::GradientTally& tally) {
  int64_t padding = 0;
  for_each_gradient([&](const HeldUnit& held, ShardedGradient& gradient) {
    for (const Piece& piece : held.pieces) {
      if (!piece.primary) continue;
      runtime_.optimizer_kernels.measure(gradient.at(piece.padded), tally);
      padding += piece.padded.size() - piece.elements.size();
    }
  });
  tally.zeros.sub_(padding);
}

}  // namespace fullbore
