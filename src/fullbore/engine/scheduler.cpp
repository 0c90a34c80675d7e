#include "fullbore/engine/scheduler.h"

#include <algorithm>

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

Stages cut_model(const nn::Model& model, const nn::Microbatch& typical, const ScheduleOptions& options,
                 const std::vector<int>& rank_of_stage) {
  return {model, typical, rank_of_stage,
          options.rank_of_block.empty() ? cut_stages(estimated_costs(model, typical), rank_of_stage)
                                        : follow_placement(model, options, rank_of_stage)};
}

schedule::Request request_for(const ScheduleOptions& options, int ranks, int microbatches) {
  return {.kind = options.kind, .ranks = ranks, .microbatches = microbatches, .chunks = options.chunks};
}

Program generate_within_limit(const ScheduleOptions& options, schedule::Request request,
                              Objective objective) {
  request.objective = objective;
  if (!options.memory) return options.program ? *options.program : schedule::generate(request);

  const double limit = *options.memory * memory_of_1f1b(*request.costs, request.ranks);
  request.memory_limit = limit;
  try {
    if (!options.program) return schedule::generate(request);
    verify(*options.program, *request.costs, limit);
    return *options.program;
  } catch (const UserError& error) {
    throw UserError(cat("--schedule-memory ", *options.memory, " is too little: ", error.what()));
  }
}

}  // namespace

bool depends_on_costs(const ScheduleOptions& options, int ranks) {
  return ranks > 1 && !options.program && schedule::searches(options.kind);
}

std::vector<int> place_stages(const ScheduleOptions& options, int ranks, int microbatches) {
  const auto& given = options.program;
  if (!given) return place_stages(request_for(options, ranks, microbatches));
  FULLBORE_REQUIRE(given->ranks() == ranks, "The schedule has rows for ", given->ranks(),
                   " ranks, but --pp is ", ranks, ".");
  FULLBORE_REQUIRE(given->microbatches == microbatches, "The schedule has ", given->microbatches,
                   " microbatches, but --batch-size, --micro-batch-size and --dp make ", microbatches, ".");
  return given->rank_of_stage;
}

Orders generate_orders(const ScheduleOptions& options, const Stages& stages, int microbatches,
                       const schedule::Costs& costs) {
  schedule::Request request = request_for(options, stages.ranks(), microbatches);
  request.costs = costs;
  Orders orders{.waiting = generate_within_limit(options, request, Objective::Makespan)};

  const bool insists = options.post_validation == PostValidation::On;
  if (!insists && (options.post_validation == PostValidation::Off || stages.tie_ranks())) return orders;
  Program ahead = depends_on_costs(options, stages.ranks())
                      ? generate_within_limit(options, request, Objective::Span)
                      : orders.waiting;
  if (insists || simulate(ahead, costs).span < (1 - kLeastSaving) * simulate(orders.waiting, costs).makespan)
    orders.ahead = std::move(ahead);
  return orders;
}

Scheduler::Scheduler(const nn::Model& model, const nn::Microbatch& typical, ScheduleOptions options,
                     int ranks, int microbatches, Demands demands)
    : options_(std::move(options)),
      demands_(std::move(demands)),
      microbatches_(microbatches),
      stages_(cut_model(model, typical, options_, place_stages(options_, ranks, microbatches))) {
  plan(estimated_costs(model, typical), /*latency=*/0);
  forwards_ = add_transfers(add_swaps(keep_forwards(waiting_), schedule::Cargo::Weights));
}

bool Scheduler::wants_costs() const { return depends_on_costs(options_, stages_.ranks()); }

void Scheduler::plan(const std::vector<schedule::StageCost>& blocks, double latency) {
  const schedule::Costs costs = stages_.costs(blocks, latency);
  const Orders orders = generate_orders(options_, stages_, microbatches_, costs);
  costs_ = costs;
  waiting_ = compile(orders.waiting);
  ahead_.reset();
  if (orders.ahead) ahead_ = compile(*orders.ahead);
}

schedule::Phases Scheduler::compile(const Program& program) const {
  if (const auto early = first_reordered_gradient(program); early && demands_.keeps_gradient_order) {
    throw UserError(cat("--reproducible adds gradients in the order of the microbatches, but --schedule ",
                        options_.kind, " runs ", to_string(*early),
                        " ahead of its turn. Choose another schedule."));
  }
  const Program compiled = stages_.compile(program, options_.recompute, demands_);
  verify(compiled);
  return split_opening(compiled);
}

}  // namespace fullbore
