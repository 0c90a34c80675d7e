#include "fullbore/engine/engine.h"

#include <ATen/ops/empty.h>

#include <cmath>
#include <utility>

#include "fullbore/base/clock.h"
#include "fullbore/base/error.h"

namespace fullbore {
namespace {

std::vector<BlockParameters> place_parameters(const nn::Model& model, const std::vector<int>& rank_of_block) {
  std::vector<BlockParameters> blocks;
  for (size_t block = 0; block < model.size(); ++block) {
    BlockParameters& placed = blocks.emplace_back(BlockParameters{.pipeline_rank = rank_of_block[block]});
    for (const auto& parameter : model[block]->parameters()) placed.parameters.push_back(parameter.get());
  }
  return blocks;
}

}  // namespace

Engine::Engine(nn::Model model, const nn::Microbatch& typical, const EngineOptions& options, World world,
               const ParameterValues& weights)
    : model_(std::move(model)),
      random_(options.seed),
      runtime_(options.device, options.dtype, options.stress),
      scheduler_(model_, typical, options.schedule, options.pp, options.microbatches),
      mesh_(std::move(world), options.pp, options.dp),
      everyone_(mesh_.connect_all("everyone")),
      parameters_(place_parameters(model_, scheduler_.rank_of_block()), runtime_, mesh_),
      optimizer_(parameters_.units(), options.adamw, runtime_),
      judge_(options.clip, options.dtype == at::kHalf ? LossScale(options.loss_scale) : LossScale()),
      tally_(runtime_, mesh_),
      executor_(model_, scheduler_.waiting().rest, runtime_, mesh_, parameters_) {
  executor_.loss().bins = tally_.loss_bins();
  if (scheduler_.wants_costs()) profile_.emplace(std::ssize(model_));
  if (options.trace) trace_.emplace(everyone_);
  if (scheduler_.ahead()) optimizer_.prepare_previews();
  load(weights);
}

Engine::~Engine() {
  // After a step that failed, the streams may be waiting for ranks that will never answer.
  if (step_start_) mesh_.abort();
}

void Engine::load(const ParameterValues& weights) {
  for (const Unit* unit : parameters_.units()) {
    for (const Slot& slot : unit->slots()) {
      const Parameter& parameter = *slot.parameter;
      const at::Tensor values =
          weights ? weights(parameter) : initial_values(parameter.spec(), random_.with("weights"));
      if (parameter.trainable()) {
        optimizer_.set_master(parameter, values);
      } else {
        parameter.weight().copy_(values);
      }
    }
  }
}

template <class Work>
void Engine::timed(std::string_view phase, int64_t step, const Work& work) {
  const double start = now();
  work();
  synchronize(runtime_.device);
  phase_seconds_[phase] += now() - start;
  if (trace_) trace_->add(phase, step, start, now());
}

StepResult Engine::step(const Batch& batch, const Batch* next) {
  compute_gradients(batch);
  return apply_gradients(batch, next);
}

void Engine::compute_gradients(const Batch& batch) {
  FULLBORE_ASSERT(!step_start_, "The previous step has not ended");
  FULLBORE_ASSERT(opened_step_.value_or(batch.step) == batch.step, "Step ", batch.step,
                  " is not the one announced");
  step_start_ = now();

  const bool opened = std::exchange(opened_step_, std::nullopt).has_value();
  const schedule::Phases& phases = opened ? scheduler_.ahead().value() : scheduler_.waiting();
  if (!opened) run(phases.opening, batch);
  executor_.loss().gradient_scale =
      static_cast<float>(judge_.loss_scale() / static_cast<double>(std::max<int64_t>(batch.tokens, 1)));
  run(phases.rest, batch);
  executor_.finish_step();
  timed("reduce", batch.step, [&] {
    const Stopwatch waiting(seconds_waited_for_sums_);
    parameters_.finish_gradients();
  });
}

StepResult Engine::apply_gradients(const Batch& batch, const Batch* next) {
  FULLBORE_ASSERT(step_start_, "There are no gradients to apply");
  timed("norm", batch.step, [&] { parameters_.measure_gradients(tally_.gradient()); });
  tally_.start(take_idle_seconds());

  const Verdict expected = judge_.expected();
  const bool runs_ahead = next != nullptr && should_run_ahead();
  if (runs_ahead) {
    timed("update", batch.step, [&] { optimizer_.preview(batch.lr, expected); });
    run(scheduler_.ahead().value().opening, *next);
  }

  StepResult result = await_totals(batch);
  const Verdict verdict = judge(result);
  if (runs_ahead && verdict == expected) {
    opened_step_ = next->step;
    result.speculation = Speculation::Accepted;
  } else if (runs_ahead) {
    executor_.discard();
    result.speculation = Speculation::Redone;
  }
  timed("update", batch.step, [&] { optimizer_.step(batch.lr, verdict); });

  if (profile_ && profile_->end_step()) plan_with_measured_costs(result);
  runtime_.pool.trim();
  result.phase_seconds = std::exchange(phase_seconds_, {});
  result.seconds = now() - std::exchange(step_start_, std::nullopt).value();
  return result;
}

void Engine::run(const schedule::Program& phase, const Batch& batch) {
  FULLBORE_ASSERT(std::ssize(batch.microbatches) == phase.microbatches, "The batch has ",
                  batch.microbatches.size(), " microbatches, and the program ", phase.microbatches);
  executor_.set_recording(profile_ || (trace_ && batch.step <= Trace::kMaxSteps));
  timed("passes", batch.step, [&] {
    executor_.run(phase.actions[mesh_.pipeline_rank()], batch.microbatches,
                  random_.with("dropout").with(batch.step));
  });
  const std::vector<pipeline::Record> records = executor_.take_records();
  if (profile_) profile_->add(records);
  if (trace_) trace_->add(records, batch.step, model_);
}

// Not while the costs are measured, since the program is about to change.
bool Engine::should_run_ahead() const { return scheduler_.ahead() && !profile_ && judge_.is_predictable(); }

StepResult Engine::await_totals(const Batch& batch) {
  StepTotals totals;
  timed("norm", batch.step, [&] {
    const Stopwatch waiting(seconds_waited_for_sums_);
    totals = tally_.finish();
  });
  return {.step = batch.step,
          .lr = batch.lr,
          .tokens = batch.tokens,
          .loss = totals.loss_sum / static_cast<double>(std::max<int64_t>(batch.tokens, 1)),
          .grad_norm = std::sqrt(totals.gradient_squares) / judge_.loss_scale(),
          .grad_zeros = totals.gradient_zeros,
          .loss_scale = judge_.loss_scale(),
          .idle_seconds = std::move(totals.idle_seconds),
          .peak_memory_bytes = std::move(totals.peak_memory_bytes)};
}

Verdict Engine::judge(StepResult& result) {
  const Verdict verdict =
      result.tokens > 0 ? judge_.decide(result.loss, result.grad_norm) : judge_.pass_over();
  result.skipped = verdict.skip;
  result.skipped_steps = judge_.skipped_steps();
  if (result.tokens == 0) {
    result.warnings.push_back(cat("Step ", result.step, " was skipped: it has no targets."));
  } else if (judge_.is_failing()) {
    result.warnings.push_back(
        cat("Step ", result.step,
            " was skipped: its loss or gradient is infinite or NaN. The run may have diverged."));
  }
  return verdict;
}

double Engine::take_idle_seconds() {
  const double so_far = executor_.seconds_waited() + seconds_waited_for_sums_;
  return so_far - std::exchange(idle_seconds_reported_, so_far);
}

void Engine::plan_with_measured_costs(StepResult& result) {
  const MeasuredCosts costs =
      std::exchange(profile_, std::nullopt).value().share(everyone_, executor_.links().measure_latency());
  try {
    scheduler_.plan(costs.blocks, costs.latency);
    if (scheduler_.ahead()) optimizer_.prepare_previews();
  } catch (const UserError& error) {
    // The program that has run so far is a better answer than ending the run.
    result.warnings.push_back(
        cat("The schedule stays as it is, although it passes the memory limit as measured. ", error.what()));
  }
}

at::Tensor Engine::gather(const Parameter& parameter, Part part) {
  const bool as_weight = part == Part::Weight || (part == Part::Master && !parameter.trainable());
  const int source = mesh_.rank_at(parameters_.home_of(parameter), /*replica=*/0);
  const auto own = [&] {
    if (as_weight) return parameter.weight();
    return part == Part::Master ? optimizer_.master(parameter) : parameter.gradient();
  };

  if (mesh_.rank() != 0) {
    if (mesh_.rank() == source) everyone_.send(own(), 0);
    return {};
  }
  at::Tensor whole = at::empty(parameter.spec().shape, as_weight ? runtime_.dtype : at::kFloat);
  if (source == 0) return whole.copy_(own());
  everyone_.receive(whole, source);
  return whole;
}

}  // namespace fullbore
