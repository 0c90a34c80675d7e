#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "fullbore/base/guarded.h"
#include "fullbore/base/json.h"
#include "fullbore/comm/mesh.h"
#include "fullbore/engine/profile.h"
#include "fullbore/engine/scheduler.h"
#include "fullbore/engine/state.h"
#include "fullbore/engine/step.h"
#include "fullbore/engine/tally.h"
#include "fullbore/engine/trace.h"
#include "fullbore/nn/block.h"
#include "fullbore/optim/adamw.h"
#include "fullbore/optim/judge.h"
#include "fullbore/params/store.h"
#include "fullbore/pipeline/executor.h"

namespace fullbore {

struct EngineOptions {
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;
  Layout layout;
  int microbatches = 1;  // A step, on each replica.
  ScheduleOptions schedule;
  Sharding sharding;
  Offload offload;
  AdamWOptions adamw;
  double clip = 1;              // 0 is off.
  LossScaleOptions loss_scale;  // For fp16.
  uint64_t seed = 0;
  bool trace = false;
  bool initializes = true;  // Otherwise the caller does, or writes every region of state().
  Stress stress;
};

Demands demands_of(const EngineOptions& options);

// One rank's part in training a model. Every rank makes the same calls, in the same order.
class Engine {
 public:
  // The stages are cut for microbatches like `typical`. Without `weights` the model starts from random ones.
  Engine(nn::Model model, const nn::Microbatch& typical, const EngineOptions& options, World world,
         const ParameterValues& weights = nullptr);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  void initialize(const ParameterValues& weights);

  // Told the `next` batch, the engine may run that step's opening while this step's norm is summed, on the
  // weights that it expects. It throws the opening away if the norm proves them wrong, so no bit depends on
  // this.
  StepResult step(const Batch& batch, const Batch* next = nullptr);

  // The two halves of step(), for a look at the gradients in between.
  void compute_gradients(const Batch& batch);
  StepResult apply_gradients(const Batch& batch, const Batch* next = nullptr);

  // The sum of the batch's losses, by forwards alone. The step before it must not have been told its next
  // batch.
  double evaluate(const Batch& batch);

  // The same on all ranks: whether a step or an evaluation has told them of a request to stop.
  bool is_stopping() const { return stopping_; }

  // Between steps, these two are all that a run needs to go on. The progress is the same on every rank.
  State& state() { return state_; }
  Json progress() const;
  void restore_progress(const Json& progress);

  // Any thread may call these two. A request on one rank sets StepResult::stop on all, in this step or the
  // next.
  void request_stop() { stop_requested_ = true; }
  // As in "step 12, 3F2 (the forward of mlp.1 on microbatch 2)".
  std::string activity() const;

  // With the option `trace`. See Trace::gather().
  std::string gather_trace() const { return trace_.value().gather(); }

  const nn::Model& model() const { return model_; }
  const Mesh& mesh() const { return mesh_; }
  const Scheduler& scheduler() const { return scheduler_; }
  const Pool& pool() const { return runtime_.pool; }

 private:
  void run(const schedule::Program& phase, const Batch& batch);
  bool should_run_ahead() const;
  StepResult await_totals(const Batch& batch);
  void plan_with_measured_costs(StepResult& result);
  Verdict judge(StepResult& result);
  double take_idle_seconds();
  std::map<std::string_view, Lane::Seconds> take_lane_seconds();

  // Adds the time of the work to a phase of the step, and says where in the step a RunError came.
  template <class Work>
  void timed(std::string_view phase, int64_t step, const Work& work);

  nn::Model model_;
  RandomKey random_;
  Runtime runtime_;
  Scheduler scheduler_;
  Mesh mesh_;
  Group everyone_;
  ParameterStore parameters_;
  AdamW optimizer_;
  State state_;
  Judge judge_;
  Tally tally_;
  pipeline::Executor executor_;
  std::optional<Profile> profile_;  // Until the scheduler has its costs.
  std::optional<Trace> trace_;

  std::atomic<bool> stop_requested_ = false;
  bool stopping_ = false;
  Guarded<std::pair<int64_t, std::string_view>> phase_;  // The latest step and phase that began.
  std::optional<int64_t> opened_step_;                   // Whose opening has run ahead, and stands.
  std::optional<double> step_start_;                     // While a step is under way.
  std::map<std::string_view, double> phase_seconds_;
  double seconds_waited_for_totals_ = 0;
  double idle_seconds_reported_ = 0;
};

}  // namespace fullbore
