#include "fullbore/pipeline/executor.h"

#include <c10/core/GradMode.h>

#include "fullbore/base/clock.h"

namespace fullbore::pipeline {

using schedule::Action;
using schedule::Op;

Executor::Executor(const nn::Model& model, const schedule::Program& program, const Runtime& runtime,
                   Mesh& mesh, ParameterStore& parameters)
    : rank_of_stage_(program.rank_of_stage),
      parameters_(parameters),
      links_(program, runtime, mesh),
      workspace_{.runtime = runtime} {
  for (int stage = 0; stage < program.stages(); ++stage) {
    if (rank_of_stage_[stage] != mesh.pipeline_rank()) continue;
    stages_.try_emplace(stage, *model[stage], stage, program.stages(), workspace_);
  }
}

void Executor::run(std::span<const Action> actions, std::span<const nn::Microbatch> microbatches,
                   RandomKey random) {
  const c10::AutoGradMode with_graphs(true);
  for (const Action& action : actions) perform(action, microbatches, random);
}

template <class Work>
void Executor::compute(Op op, const Action& action, const Work& work) {
  if (!recording_) return work();
  const double start = now() - seconds_waited();
  const int64_t saved = workspace_.saved.bytes();
  work();
  synchronize(workspace_.runtime.device);
  records_.push_back({.action = {op, action.stage, action.microbatch},
                      .start = start + seconds_waited(),
                      .end = now(),
                      .saved_bytes = workspace_.saved.bytes() - saved});
}

void Executor::perform(const Action& action, std::span<const nn::Microbatch> microbatches, RandomKey random) {
  Stage& stage = stages_.at(action.stage);
  const int microbatch = action.microbatch;
  switch (action.op) {
    case Op::Forward:
      return compute(action.op, action, [&] { stage.forward(microbatch, microbatches[microbatch], random); });
    case Op::Forget:
      return compute(action.op, action, [&] { stage.forget(microbatch); });
    case Op::Recompute:
      return compute(action.op, action, [&] { stage.recompute(microbatch); });
    case Op::Input:
      return compute(action.op, action, [&] { stage.input_gradient(microbatch); });
    case Op::Weight:
      return compute(action.op, action, [&] { stage.weight_gradient(); });
    case Op::Backward:
      compute(Op::Input, action, [&] { stage.input_gradient(microbatch); });
      return compute(Op::Weight, action, [&] { stage.own_weight_gradient(); });
    case Op::SendForward:
    case Op::SendBackward:
      return links_.send(rank_of_stage_[action.peer],
                         workspace_.mailboxes.take({action.stage, action.peer, microbatch}));
    case Op::ReceiveForward:
    case Op::ReceiveBackward:
      return workspace_.mailboxes.put({action.peer, action.stage, microbatch},
                                      links_.receive(rank_of_stage_[action.peer]));
    case Op::Reduce:
      return parameters_.reduce(action.stage);
  }
}

void Executor::discard() {
  workspace_.mailboxes.clear();
  for (auto& [index, stage] : stages_) stage.discard();
}

void Executor::finish_step() const {
  for (const auto& [index, stage] : stages_) stage.expect_finished();
  workspace_.mailboxes.expect_empty();
}

}  // namespace fullbore::pipeline
