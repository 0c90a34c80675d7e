#include "fullbore/engine/scheduler.h"

#include <algorithm>
#include <unordered_map>

#include "fullbore/base/error.h"
#include "fullbore/schedule/partition.h"
#include "fullbore/schedule/simulate.h"
#include "fullbore/schedule/swaps.h"
#include "fullbore/schedule/verify.h"

namespace fullbore {
namespace {

using schedule::Objective;
using schedule::Program;

// Running ahead costs a pass over the optimizer's state, so it must save at least this share of a step.
constexpr double kLeastSaving = 0.03;

std::vector<schedule::StageCost> estimated_costs(const nn::Model& model, const nn::Microbatch& typical) {
  std::vector<schedule::StageCost> costs;
  for (const auto& block : model) {
    const auto [forward, input, weight] = block->cost(typical);
    costs.push_back({.time = {forward, input, weight}});
  }
  return costs;
}

// Each block goes to the first stage of its rank that does not come before that of the previous block.
std::vector<int> follow_placement(const nn::Model& model, const ScheduleOptions& options,
                                  const std::vector<int>& rank_of_stage) {
  std::vector<int> stage_of_block(model.size());
  auto stage = rank_of_stage.begin();
  for (size_t block = 0; block < model.size(); ++block) {
    const int rank = options.rank_of_block.at(block);
    stage = std::find(stage, rank_of_stage.end(), rank);
    FULLBORE_REQUIRE(stage != rank_of_stage.end(), model[block]->name(), " is placed on rank ", rank,
                     ", but the schedule ", options.kind, " does not come back there: it visits the ranks ",
                     join(rank_of_stage),
                     ". zb-v goes there and back, and interleaved goes round --chunks times.");
    stage_of_block[block] = static_cast<int>(stage - rank_of_stage.begin());
  }
  return stage_of_block;
}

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

Scheduler::Scheduler(const nn::Model& model, const nn::Microbatch& typical, ScheduleOptions options,
                     int ranks, int microbatches, Demands demands)
    : options_(std::move(options)),
      demands_(std::move(demands)),
      request_{
          .kind = options_.kind, .ranks = ranks, .microbatches = microbatches, .chunks = options_.chunks} {
  if (const auto& given = options_.program) {
    FULLBORE_REQUIRE(given->ranks() == ranks, "The schedule has rows for ", given->ranks(),
                     " ranks, but --pp is ", ranks, ".");
    FULLBORE_REQUIRE(given->microbatches == microbatches, "The schedule has ", given->microbatches,
                     " microbatches, but --batch-size, --micro-batch-size and --dp make ", microbatches, ".");
  }
  const std::vector<int> rank_of_stage =
      options_.program ? options_.program->rank_of_stage : place_stages(request_);
  const std::vector<schedule::StageCost> blocks = estimated_costs(model, typical);
  stages_ = static_cast<int>(rank_of_stage.size());
  stage_of_block_ = options_.rank_of_block.empty() ? cut_stages(blocks, rank_of_stage)
                                                   : follow_placement(model, options_, rank_of_stage);
  tied_blocks_ = blocks_tied_across_ranks(model, stage_of_block_, rank_of_stage);
  for (int block = 0; block < std::ssize(model); ++block) {
    if (!model[block]->can_defer(typical)) undeferring_blocks_.insert(block);
    if (model[block]->uses().dense.empty()) lookup_blocks_.insert(block);
    for (const int source : model[block]->skips().from) skips_.push_back({source, block});
  }
  plan(blocks, /*latency=*/0);
  forwards_ = add_transfers(add_swaps(keep_forwards(waiting_), schedule::Cargo::Weights));
}

bool Scheduler::wants_costs() const {
  return request_.ranks > 1 && !options_.program && schedule::searches(options_.kind);
}

void Scheduler::plan(const std::vector<schedule::StageCost>& blocks, double latency) {
  const schedule::Costs costs = stage_costs(blocks, stage_of_block_, stages_, latency);
  const bool insists = options_.post_validation == PostValidation::On;
  const bool may_run_ahead =
      insists || (options_.post_validation == PostValidation::Auto && tied_blocks_.empty());
  const Program waiting = generate(costs, Objective::Makespan);
  const Program ahead = may_run_ahead && wants_costs() ? generate(costs, Objective::Span) : waiting;
  const bool pays = simulate(ahead, costs).span < (1 - kLeastSaving) * simulate(waiting, costs).makespan;

  costs_ = costs;
  waiting_ = compile(waiting);
  ahead_.reset();
  if (insists || (may_run_ahead && pays)) ahead_ = compile(ahead);
}

Program Scheduler::generate(const schedule::Costs& costs, Objective objective) const {
  schedule::Request request = request_;
  request.costs = costs;
  request.objective = objective;
  if (!options_.memory) return options_.program ? *options_.program : schedule::generate(request);

  const double limit = *options_.memory * memory_of_1f1b(costs, request.ranks);
  request.memory_limit = limit;
  try {
    if (!options_.program) return schedule::generate(request);
    verify(*options_.program, costs, limit);
    return *options_.program;
  } catch (const UserError& error) {
    throw UserError(cat("--schedule-memory ", *options_.memory, " is too little: ", error.what()));
  }
}

schedule::Phases Scheduler::compile(const Program& program) const {
  if (const auto early = first_reordered_gradient(program); early && demands_.keeps_gradient_order) {
    throw UserError(cat("--reproducible adds gradients in the order of the microbatches, but --schedule ",
                        options_.kind, " runs ", to_string(*early),
                        " ahead of its turn. Choose another schedule."));
  }
  Program lowered = join_backward(lower(program, stage_of_block_, tied_blocks_), undeferring_blocks_);
  lowered.lookup_stages = lookup_blocks_;
  lowered.edges.insert(lowered.edges.end(), skips_.begin(), skips_.end());
  if (options_.recompute) lowered = add_recomputation(std::move(lowered));
  lowered = add_reductions(std::move(lowered), demands_.reduces_each_microbatch);
  for (const schedule::Cargo cargo : demands_.swapped) lowered = add_swaps(std::move(lowered), cargo);
  lowered = add_transfers(std::move(lowered));
  verify(lowered);
  return split_opening(lowered);
}

}  // namespace fullbore
