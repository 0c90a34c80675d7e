#include "fullbore/pipeline/stage.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "fullbore/base/error.h"
#include "fullbore/pipeline/transfer.h"

namespace fullbore::pipeline {

void Stage::forward(int microbatch, const nn::Microbatch& data, std::optional<RandomKey> random) {
  Graph& graph = graphs_.emplace(microbatch, Graph{.pass = workspace_.pass(queue_, data)}).first->second;
  graph.pass.random = random.value_or(RandomKey()).with(index_);
  graph.pass.training = random.has_value();
  graph.pass.can_defer = can_defer_;
  graph.pass.journal = &graph.saved;
  if (!is_first()) graph.inputs = receive(workspace_.mailboxes, inbound(microbatch));
  const nn::Tensors outputs = block_.forward(graph.pass, is_first() ? data.inputs : graph.inputs);
  graph.root = is_last_ ? outputs.at(0) : send(workspace_.mailboxes, outbound(microbatch), outputs);
  if (!random) graphs_.erase(microbatch);
}

void Stage::forget(int microbatch) {
  Graph& graph = graphs_.at(microbatch);
  graph.root.reset();
  graph.saved.clear();
  for (const nn::Tensor& input : std::exchange(graph.inputs, {})) {
    graph.kept_inputs.emplace_back(graph.pass.save(input.defined() ? input.contiguous() : input),
                                   nn::needs_gradient(input));
  }
}

void Stage::recompute(int microbatch) {
  Graph& graph = graphs_.at(microbatch);
  nn::Tensors inputs;
  for (const auto& [saved, needs_gradient] : graph.kept_inputs) {
    const nn::Tensor input = saved.get();
    inputs.push_back(needs_gradient ? input.detach().requires_grad_() : input);
  }
  const nn::Tensors outputs = block_.forward(
      graph.pass, is_first() ? graph.pass.microbatch.inputs
                             : return_gradients(workspace_.mailboxes, inbound(microbatch), inputs));
  graph.root =
      is_last_ ? outputs.at(0) : expect_gradients(workspace_.mailboxes, outbound(microbatch), outputs);
}

void Stage::input_gradient(int microbatch, bool weights_wait) {
  Graph& graph = graphs_.at(microbatch);
  // So that the backward frees each tensor as it is done with it.
  graph.pass.journal = nullptr;
  graph.saved.clear();

  queue_.open_entry(weights_wait);
  nn::backward(graph.root);
  graphs_.erase(microbatch);
  if (!is_first()) ensure_answer(workspace_.mailboxes, inbound(microbatch));
  queue_.close_entry();
  if (weights_wait) waiting_.push_back(microbatch);
}

void Stage::weight_gradient() {
  nn::accumulate(workspace_.runtime, queue_.take_oldest());
  waiting_.pop_front();
}

void Stage::own_weight_gradient() { nn::accumulate(workspace_.runtime, queue_.take_newest()); }

void Stage::park_activations(int microbatch) {
  Graph& graph = graphs_.at(microbatch);
  graph.inputs.clear();  // Only forget() needs them, which follows its forward at once.
  for (const Saved& saved : graph.saved) saved.swap_out(*workspace_.runtime.tier);
}

void Stage::fetch_activations(int microbatch) const {
  // The backward needs the last one first.
  for (const Saved& saved : graphs_.at(microbatch).saved | std::views::reverse) saved.swap_in();
}

void Stage::park_operands(int microbatch) const {
  if (!workspace_.runtime.offload.deferred) return;  // They are in shares, which is all that was asked.
  for (const nn::DeferredGradient& gradient : entry_of(microbatch)) {
    gradient.input.swap_out(*workspace_.runtime.tier);
    gradient.grad_output.swap_out(*workspace_.runtime.tier);
  }
}

void Stage::fetch_operands(int microbatch) const {
  for (const nn::DeferredGradient& gradient : entry_of(microbatch)) gradient.prefetch();
}

const nn::WeightGradientQueue::Entry& Stage::entry_of(int microbatch) const {
  return queue_.at(std::ranges::find(waiting_, microbatch) - waiting_.begin());
}

void Stage::expect_finished() const {
  FULLBORE_ASSERT(graphs_.empty(), "The step ended before the backward of ", block_.name());
  queue_.expect_empty();
}

}  // namespace fullbore::pipeline
