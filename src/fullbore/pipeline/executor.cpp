#include "fullbore/pipeline/executor.h"

#include <c10/core/GradMode.h>

#include "fullbore/base/clock.h"
#include "fullbore/base/error.h"

namespace fullbore::pipeline {

using schedule::Action;
using schedule::Cargo;
using schedule::Op;

Executor::Executor(const nn::Model& model, const nn::Microbatch& typical, const schedule::Program& program,
                   const Runtime& runtime, Mesh& mesh, ParameterStore& parameters)
    : rank_of_stage_(program.rank_of_stage),
      parameters_(parameters),
      links_(program, runtime, mesh),
      workspace_{.runtime = runtime, .peers = nn::Peers(runtime, mesh)} {
  for (int stage = 0; stage < program.stages(); ++stage) {
    if (rank_of_stage_[stage] != mesh.pipeline_rank()) continue;
    stages_.try_emplace(stage, *model[stage], stage, program.stages(), model[stage]->can_defer(typical),
                        workspace_);
  }
}

void Executor::run(std::span<const Action> actions, std::span<const nn::Microbatch> microbatches,
                   std::optional<RandomKey> random) {
  const c10::AutoGradMode with_graphs(random.has_value());
  for (const Action& action : actions) {
    *current_.lock() = action;
    perform(action, microbatches, random);
  }
  current_.lock()->reset();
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

void Executor::perform(const Action& action, std::span<const nn::Microbatch> microbatches,
                       std::optional<RandomKey> random) {
  const int block = action.stage;
  const int microbatch = action.microbatch;
  Stage& stage = stages_.at(block);
  switch (action.op) {
    case Op::Forward:
      FULLBORE_ASSERT(microbatch < std::ssize(microbatches), "The batch has no microbatch ", microbatch);
      parameters_.bind_weights(block);
      return compute(action.op, action, [&] { stage.forward(microbatch, microbatches[microbatch], random); });
    case Op::Forget:
      return compute(action.op, action, [&] { stage.forget(microbatch); });
    case Op::Recompute:
      parameters_.bind_weights(block);
      return compute(action.op, action, [&] { stage.recompute(microbatch); });
    case Op::Input:
      parameters_.bind_weights(block);
      return compute(action.op, action, [&] { stage.input_gradient(microbatch, /*weights_wait=*/true); });
    case Op::Weight:
      parameters_.bind_gradient(block);
      compute(action.op, action, [&] { stage.weight_gradient(); });
      return parameters_.unbind_gradient(block);
    case Op::Backward:
      parameters_.bind_weights(block);
      parameters_.bind_gradient(block);
      compute(Op::Input, action, [&] { stage.input_gradient(microbatch, /*weights_wait=*/false); });
      compute(Op::Weight, action, [&] { stage.own_weight_gradient(); });
      return parameters_.unbind_gradient(block);
    case Op::SendForward:
    case Op::SendBackward:
      return links_.send(rank_of_stage_[action.peer],
                         workspace_.mailboxes.take({block, action.peer, microbatch}));
    case Op::ReceiveForward:
    case Op::ReceiveBackward:
      return workspace_.mailboxes.put({action.peer, block, microbatch},
                                      links_.receive(rank_of_stage_[action.peer]));
    case Op::Reduce:
      return parameters_.reduce(block, /*last=*/microbatch < 0);
    case Op::SwapIn:
    case Op::SwapOut:
      return swap(action, stage);
  }
}

void Executor::swap(const Action& action, Stage& stage) {
  const bool in = action.op == Op::SwapIn;
  switch (action.cargo) {
    case Cargo::Weights:
      return in ? parameters_.gather(action.stage) : parameters_.release(action.stage);
    case Cargo::Gradient:
      return in ? parameters_.fetch_gradient(action.stage) : parameters_.park_gradient(action.stage);
    case Cargo::Activations:
      return in ? stage.fetch_activations(action.microbatch) : stage.park_activations(action.microbatch);
    case Cargo::Operands:
      return in ? stage.fetch_operands(action.microbatch) : stage.park_operands(action.microbatch);
    case Cargo::None:
      break;
  }
}

void Executor::discard() {
  // A neighbour may still be in its forwards, and this rank may be about to end.
  links_.finish_sends();
  workspace_.mailboxes.clear();
  for (auto& [index, stage] : stages_) stage.discard();
  parameters_.release_all();
}

void Executor::finish_step() const {
  for (const auto& [index, stage] : stages_) stage.expect_finished();
  workspace_.mailboxes.expect_empty();
}

}  // namespace fullbore::pipeline
