#include "fullbore/engine/planner/predictor.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "fullbore/engine/planner/pace.h"
#include "fullbore/schedule/partition.h"
#include "fullbore/schedule/simulate.h"

namespace fullbore::planner {
namespace {

// After so many microbatches for each of its ranks, a pipeline has shown its steady pace and its peak.
constexpr int kRoundsShown = 4;
constexpr int64_t kEffortOfACut = 400;    // Times the square of the stages.
constexpr int64_t kEffortOfASearch = 30;  // Times the square of the passes.

int microbatches_to_simulate(const EngineOptions& options) {
  const int shown = kRoundsShown * options.layout.pp + options.microbatches % options.layout.pp;
  const bool never_settles =
      options.schedule.program || options.schedule.kind == "gpipe" || options.schedule.memory;
  return never_settles ? options.microbatches : std::min(options.microbatches, shown);
}

int64_t passes_to_simulate(const EngineOptions& options) {
  const auto stages = std::ssize(place_stages(options.schedule, options.layout.pp, options.microbatches));
  return 3 * stages * microbatches_to_simulate(options);
}

// What each further microbatch adds: the time between forwards once the pipeline is full, or else the work of
// the busiest rank.
double steady_period(const schedule::Program& program, const schedule::Timeline& timeline) {
  const auto start_of_round = [&](int round) {
    const int rank = program.rank_of_stage.front();
    const std::vector<schedule::Action>& actions = program.actions[rank];
    const schedule::Action forward{schedule::Op::Forward, 0, round * program.ranks()};
    return timeline.ranks[rank].actions[std::ranges::find(actions, forward) - actions.begin()].start;
  };
  const double work = std::ranges::max(timeline.ranks, {}, &schedule::Timeline::Rank::work).work;
  return std::max((start_of_round(kRoundsShown - 1) - start_of_round(kRoundsShown - 2)) / program.ranks(),
                  work / program.microbatches);
}

// As a Profile would measure them.
std::vector<schedule::StageCost> block_costs(const Workload& workload, const Pace& pace, bool recompute) {
  std::vector<schedule::StageCost> costs;
  for (const Load& load : workload.blocks) {
    schedule::PassFigures time = pace.passes(load);
    if (recompute) time.input += time.forward;
    const double kept = std::round(recompute ? load.input : load.saved);
    const double deferred = std::round(load.deferred);
    costs.push_back({.time = time, .memory = {kept, deferred - kept, -deferred}});
  }
  return costs;
}

// The largest sum over so many neighbouring ranks.
double fullest(const std::vector<double>& by_pipeline_rank, const Layout& layout, int ranks) {
  double most = 0;
  double sum = 0;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    sum = (rank % ranks == 0 ? 0 : sum) + by_pipeline_rank[Position{layout, rank}.pipeline_rank()];
    most = std::max(most, sum);
  }
  return most;
}

}  // namespace

Predictor::Predictor(DecoderConfig config, const Hardware& hardware, const Options& options)
    : config_(std::move(config)), hardware_(hardware), options_(options) {}

const nn::Model& Predictor::model(int tensor_ranks) {
  if (!models_.contains(tensor_ranks))
    models_.emplace(tensor_ranks, make_decoder(config_, {.layout = {.tp = tensor_ranks}}));
  return models_.at(tensor_ranks);
}

const Workload& Predictor::workload(const Setup& setup) {
  const Layout& layout = setup.options.layout;
  const std::tuple key{layout.tp, layout.sp, layout.ep, setup.micro_batch_size};
  if (const auto found = workloads_.find(key); found != workloads_.end()) return found->second;
  return workloads_.emplace(key, workload_of(model(layout.tp), config_, setup)).first->second;
}

// All that does not depend on the schedule.
Footprint Predictor::standing(const Load& load, const Setup& setup) const {
  const Footprint lasting = lasting_footprint(load, setup);
  const Footprint saving =
      options_.saves_checkpoints ? checkpoint_footprint(load, hardware_, setup) : Footprint();
  return {hardware_.idle_memory + lasting.device + saving.device, lasting.tier + saving.tier};
}

// The blocks' costs grow alike with the tokens and do not depend on tp, so one cut serves many setups.
Stages Predictor::stages(const Setup& setup) {
  const EngineOptions& options = setup.options;
  const nn::Model& blocks = model(options.layout.tp);
  const std::vector<int> rank_of_stage =
      place_stages(options.schedule, options.layout.pp, options.microbatches);
  if (!cuts_.contains(rank_of_stage)) {
    cuts_.emplace(rank_of_stage, cut_stages(estimated_costs(blocks, setup.typical()), rank_of_stage));
    effort_ += kEffortOfACut * std::ssize(rank_of_stage) * std::ssize(rank_of_stage);
  }
  return {blocks, setup.typical(), rank_of_stage, cuts_.at(rank_of_stage)};
}

bool Predictor::affords_search(const Setup& setup) const {
  return passes_to_simulate(setup.options) <= options_.most_searched_passes || setup.options.schedule.memory;
}

Orders Predictor::orders(const Setup& setup, const Stages& stages, const schedule::Costs& costs) {
  ScheduleOptions options = setup.options.schedule;
  const int microbatches = microbatches_to_simulate(setup.options);
  if (!options.program && schedule::searches(options.kind)) {
    if (affords_search(setup)) {
      const int64_t passes = passes_to_simulate(setup.options);
      effort_ += kEffortOfASearch * passes * passes;
    } else {
      options.program = schedule::generate({.kind = options.kind == "zb-v" ? "zb-v" : "zb-h1",
                                            .ranks = stages.ranks(),
                                            .microbatches = microbatches});
    }
  }
  return generate_orders(options, stages, microbatches, costs);
}

Needs Predictor::estimate(const Setup& setup, const Character& character) {
  const EngineOptions& options = setup.options;
  const int pp = options.layout.pp;
  const Workload& work = workload(setup);
  const Load share = work.total.over(pp);
  const Pace pace(hardware_, setup, work);

  schedule::PassFigures passes = pace.passes(share);
  if (options.schedule.recompute) passes.input += passes.forward * (1 - 1 / work.total.blocks);
  const double pipeline = std::max(passes.total() * (options.microbatches + character.idle_time * (pp - 1)),
                                   (passes.forward + passes.input) * pp);

  // The first rank of 1F1B holds what one microbatch leaves in the whole model, and the mean rank half of it.
  const int sharers = hardware_.sharers_of_memory(options.layout.ranks());
  const double filled = std::min(1.0, static_cast<double>(options.microbatches) / pp) *
                        (sharers > options.layout.ranks() / pp ? 0.5 : 1);
  const double kept =
      filled * character.activations * (options.schedule.recompute ? work.total.input : work.total.saved);
  const double operands = filled * character.operands * work.total.deferred;
  const Holding held = holding_of(share, options);
  const double gradient = (options.sharding.each_microbatch ? held.gradient : held.whole) * sizeof(float);

  const Offload& offload = options.offload;
  const Footprint lasting = standing(share, setup);
  const double device = lasting.device + (offload.gradients ? 0 : gradient) +
                        std::max({offload.activations ? 0 : kept, offload.deferred ? 0 : operands,
                                  (share.saved + share.passing) / share.blocks});
  const double tier = lasting.tier + (offload.gradients ? gradient : 0) + (offload.activations ? kept : 0);
  return {.seconds = pipeline + pace.ending(share),
          .memory = hardware_.joint_memory(device * sharers, options.layout.ranks()),
          .tier_memory = tier * hardware_.ranks_on_a_host(options.layout.ranks())};
}

Prediction Predictor::predict(const Setup& setup) {
  const EngineOptions& options = setup.options;
  const Workload& work = workload(setup);
  const Pace pace(hardware_, setup, work);
  const Stages cut = stages(setup);
  const Orders order =
      orders(setup, cut, cut.costs(block_costs(work, pace, options.schedule.recompute), pace.latency()));
  const auto compile = [&](const schedule::Program& compute) {
    return cut.compile(compute, options.schedule.recompute, demands_of(options));
  };
  // The peak may come in any program of a run. A search starts from estimates, before costs are measured.
  std::vector<schedule::Program> programs{compile(order.waiting)};
  bool previews = order.ahead.has_value();
  if (depends_on_costs(options.schedule, options.layout.pp) && affords_search(setup)) {
    const auto estimates = estimated_costs(model(options.layout.tp), setup.typical());
    const Orders first = orders(setup, cut, cut.costs(estimates, /*latency=*/0));
    programs.push_back(compile(first.waiting));
    if (order.ahead) programs.push_back(compile(*order.ahead));
    previews = previews || first.ahead;  // It does not get to run, but room is made for it.
  }
  const schedule::Program& program = programs.front();
  const schedule::Timeline timeline =
      simulate(program, {block_costs(work, pace, /*recompute=*/false), pace.latency()});

  std::vector<Load> blocks = work.blocks;
  if (!cut.tie_ranks()) blocks.front().tables -= work.tied;
  std::vector<Load> loads(program.ranks());
  for (int block = 0; block < program.stages(); ++block) loads[program.rank_of_stage[block]] += blocks[block];

  Prediction prediction;
  std::vector<double> tier_by_rank;
  double ending = 0;
  for (int rank = 0; rank < program.ranks(); ++rank) {
    const Holding held = holding_of(loads[rank], options);
    const Footprint lasting = standing(loads[rank], setup);
    Footprint passing;
    for (const schedule::Program& each : programs) {
      const auto [device, tier] = passing_footprint(each.actions[rank], blocks, hardware_, setup, work);
      passing = {std::max(passing.device, device), std::max(passing.tier, tier)};
      effort_ += std::ssize(each.actions[rank]);
    }
    const double preview = previews ? held.working * setup.value_bytes() : 0;
    prediction.memory_by_rank.push_back(lasting.device + passing.device + preview);
    tier_by_rank.push_back(lasting.tier + passing.tier);
    ending = std::max(ending, pace.ending(loads[rank]));
  }

  const int left_out = options.microbatches - program.microbatches;
  const Layout& layout = options.layout;
  prediction.needs = {
      .seconds = timeline.makespan + (left_out > 0 ? left_out * steady_period(program, timeline) : 0) +
                 ending + (cut.tie_ranks() ? pace.tie() : 0),
      .memory = hardware_.joint_memory(
          fullest(prediction.memory_by_rank, layout, hardware_.sharers_of_memory(layout.ranks())),
          layout.ranks()),
      .tier_memory = fullest(tier_by_rank, layout, hardware_.ranks_on_a_host(layout.ranks()))};
  return prediction;
}

}  // namespace fullbore::planner
