#include "fullbore/engine/engine.h"

#include <cmath>
#include <utility>

#include "fullbore/base/clock.h"
#include "fullbore/base/error.h"

namespace fullbore {

constexpr std::string_view kEvaluation = "evaluation";

Demands demands_of(const EngineOptions& options) {
  Demands demands{.reduces_each_microbatch = options.sharding.each_microbatch,
                  .keeps_gradient_order = options.sharding.in_order};
  if (options.offload.gradients) demands.swapped.push_back(schedule::Cargo::Gradient);
  if (options.offload.activations) demands.swapped.push_back(schedule::Cargo::Activations);
  if (options.offload.deferred || options.layout.sp) demands.swapped.push_back(schedule::Cargo::Operands);
  return demands;
}

Engine::Engine(nn::Model model, const nn::Microbatch& typical, const EngineOptions& options, World world,
               const ParameterValues& weights)
    : model_(std::move(model)),
      random_(options.seed),
      runtime_(options.device, options.dtype, options.stress, options.offload),
      scheduler_(model_, typical, options.schedule, options.layout.pp, options.microbatches,
                 demands_of(options)),
      mesh_(std::move(world), options.layout),
      everyone_(mesh_.connect_all("everyone")),
      parameters_(nn::place_parameters(model_, scheduler_.rank_of_block()), options.sharding, runtime_,
                  mesh_),
      optimizer_(parameters_, options.adamw, runtime_),
      state_(parameters_, optimizer_, everyone_, options.dtype),
      judge_(options.clip, options.dtype == at::kHalf ? LossScale(options.loss_scale) : LossScale()),
      tally_(runtime_, mesh_, nn::metrics_of(model_)),
      executor_(model_, typical, scheduler_.waiting().rest, runtime_, mesh_, parameters_) {
  executor_.loss().bins = tally_.loss_bins();
  executor_.loss().counters = tally_.metric_counters();
  if (scheduler_.wants_costs()) profile_.emplace(std::ssize(model_));
  if (options.trace) trace_.emplace(everyone_);
  if (scheduler_.ahead()) optimizer_.prepare_previews();
  if (options.initializes) initialize(weights);
}

void Engine::initialize(const ParameterValues& weights) {
  const ParameterValues random_weights = [this](const Parameter& parameter) {
    return initial_values(parameter.spec(), random_.with("weights"));
  };
  state_.load(weights ? weights : random_weights);
}

Engine::~Engine() {
  // After a step that failed, the streams may be waiting for ranks that will never answer.
  if (step_start_) mesh_.abort();
}

template <class Work>
void Engine::timed(std::string_view phase, int64_t step, const Work& work) {
  const double start = now();
  *phase_.lock() = {step, phase};
  try {
    work();
    if (trace_) synchronize(runtime_.device);
  } catch (const RunError& error) {
    throw RunError(cat("In ", activity(), ": ", error.what()));
  }
  phase_.lock()->second = {};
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
  timed("reduce", batch.step, [&] { parameters_.finish_gradients(); });
}

StepResult Engine::apply_gradients(const Batch& batch, const Batch* next) {
  FULLBORE_ASSERT(step_start_, "There are no gradients to apply");
  timed("norm", batch.step, [&] { parameters_.measure_gradients(tally_.gradient()); });
  tally_.start(take_idle_seconds(), stop_requested_);

  const Verdict expected = judge_.expected();
  const bool runs_ahead = next != nullptr && should_run_ahead();
  if (runs_ahead) {
    timed("update", batch.step, [&] { optimizer_.preview(batch.lr, expected); });
    run(scheduler_.ahead().value().opening, *next);
  }

  StepResult result = await_totals(batch);
  const Verdict verdict = judge(result);
  if (runs_ahead && verdict == expected && !result.stop) {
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
  result.lane_seconds = take_lane_seconds();
  result.seconds = now() - std::exchange(step_start_, std::nullopt).value();
  return result;
}

double Engine::evaluate(const Batch& batch) {
  FULLBORE_ASSERT(!step_start_ && !opened_step_, "A step is under way");
  step_start_ = now();
  StepTotals totals;
  timed(kEvaluation, batch.step, [&] {
    executor_.set_recording(false);
    executor_.run(scheduler_.forwards().actions[mesh_.pipeline_rank()], batch.microbatches, std::nullopt);
    tally_.start(/*idle_seconds=*/0, stop_requested_);
    totals = tally_.finish(batch.tokens);
  });
  stopping_ = totals.stop;
  // None of this belongs to the next step.
  phase_seconds_.clear();
  take_idle_seconds();
  take_lane_seconds();
  step_start_.reset();
  return totals.loss_sum;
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
    const Stopwatch waiting(seconds_waited_for_totals_);
    totals = tally_.finish(batch.tokens);
  });
  stopping_ = totals.stop;
  return {.step = batch.step,
          .lr = batch.lr,
          .tokens = batch.tokens,
          .loss = totals.loss_sum / static_cast<double>(std::max<int64_t>(batch.tokens, 1)),
          .grad_norm = std::sqrt(totals.gradient_squares) / judge_.loss_scale(),
          .grad_zeros = totals.gradient_zeros,
          .loss_scale = judge_.loss_scale(),
          .stop = totals.stop,
          .metrics = std::move(totals.metrics),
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
  const double so_far =
      executor_.seconds_waited() + parameters_.seconds_waited() + seconds_waited_for_totals_;
  return so_far - std::exchange(idle_seconds_reported_, so_far);
}

std::map<std::string_view, Lane::Seconds> Engine::take_lane_seconds() {
  std::map<std::string_view, Lane::Seconds> seconds;
  nn::Peers& peers = executor_.peers();
  if (peers.operands.size() > 1) seconds["operands"] = peers.operands.take_seconds();
  if (peers.experts.size() > 1) seconds["experts"] = peers.experts.take_seconds();
  return seconds;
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

Json Engine::progress() const {
  const auto [loss_scale, skipped_steps, hopeless_steps] = judge_.state();
  Json progress{{"updates", optimizer_.updates()},
                {"skipped_steps", skipped_steps},
                {"hopeless_steps", hopeless_steps}};
  if (loss_scale) {
    progress["loss_scale"] = {{"value", loss_scale->value},
                              {"overflows", loss_scale->overflows},
                              {"clean_steps", loss_scale->clean_steps}};
  }
  return progress;
}

void Engine::restore_progress(const Json& progress) {
  Judge::State state{.skipped_steps = progress.at("skipped_steps"),
                     .hopeless_steps = progress.at("hopeless_steps")};
  if (const auto scale = progress.find("loss_scale"); scale != progress.end())
    state.loss_scale = LossScale::State{scale->at("value"), scale->at("overflows"), scale->at("clean_steps")};
  judge_.restore(state);
  optimizer_.set_updates(progress.at("updates"));
}

std::string Engine::activity() const {
  const auto [step, phase] = *phase_.lock();
  const bool evaluates = phase == kEvaluation;
  std::string when = !evaluates ? cat("step ", step)
                     : step > 0 ? cat("the evaluation after step ", step)
                                : "the evaluation";
  if (const std::optional<schedule::Action> action = executor_.current())
    return cat(when, ", ", describe(*action, model_[action->stage]->name()));
  if (evaluates) return when;
  if (step == 0) return "the start";
  return phase.empty() ? cat("the end of ", when) : cat(when, ", phase \"", phase, "\"");
}

}  // namespace fullbore
