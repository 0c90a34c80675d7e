#include "fullbore/engine/stages.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "fullbore/schedule/partition.h"
#include "fullbore/schedule/passes.h"
#include "fullbore/schedule/swaps.h"

namespace fullbore {
namespace {

std::set<int> blocks_tied_across_ranks(const nn::Model& model, const std::vector<int>& stage_of_block,
                                       const std::vector<int>& rank_of_stage) {
  std::unordered_map<const Parameter*, int> first_user;
  std::set<int> tied;
  for (int block = 0; block < std::ssize(model); ++block) {
    for (const auto& parameter : model[block]->parameters()) {
      const int first = first_user.try_emplace(parameter.get(), block).first->second;
      if (parameter->trainable() &&
          rank_of_stage[stage_of_block[first]] != rank_of_stage[stage_of_block[block]])
        tied.insert({first, block});
    }
  }
  return tied;
}

}  // namespace

std::vector<schedule::StageCost> estimated_costs(const nn::Model& model, const nn::Microbatch& typical) {
  std::vector<schedule::StageCost> costs;
  for (const auto& block : model) {
    const auto [forward, input, weight] = block->cost(typical);
    costs.push_back({.time = {forward, input, weight}});
  }
  return costs;
}

Stages::Stages(const nn::Model& model, const nn::Microbatch& typical, std::vector<int> rank_of_stage,
               std::vector<int> stage_of_block)
    : rank_of_stage_(std::move(rank_of_stage)),
      stage_of_block_(std::move(stage_of_block)),
      tied_blocks_(blocks_tied_across_ranks(model, stage_of_block_, rank_of_stage_)) {
  for (int block = 0; block < std::ssize(model); ++block) {
    if (!model[block]->can_defer(typical)) undeferring_blocks_.insert(block);
    if (model[block]->uses().dense.empty()) lookup_blocks_.insert(block);
    for (const int source : model[block]->skips().from) skips_.push_back({source, block});
  }
}

int Stages::ranks() const { return std::ranges::max(rank_of_stage_) + 1; }

schedule::Costs Stages::costs(const std::vector<schedule::StageCost>& blocks, double latency) const {
  return stage_costs(blocks, stage_of_block_, static_cast<int>(rank_of_stage_.size()), latency);
}

schedule::Program Stages::compile(const schedule::Program& program, bool recompute,
                                  const Demands& demands) const {
  schedule::Program lowered =
      join_backward(lower(program, stage_of_block_, tied_blocks_), undeferring_blocks_);
  lowered.lookup_stages = lookup_blocks_;
  lowered.edges.insert(lowered.edges.end(), skips_.begin(), skips_.end());
  if (recompute) lowered = add_recomputation(std::move(lowered));
  lowered = add_reductions(std::move(lowered), demands.reduces_each_microbatch);
  for (const schedule::Cargo cargo : demands.swapped) lowered = add_swaps(std::move(lowered), cargo);
  return add_transfers(std::move(lowered));
}

}  // namespace fullbore
