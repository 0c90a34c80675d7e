#include "fullbore/pipeline/stage.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "fullbore/base/error.h"
#include "fullbore/pipeline/transfer.h"

namespace fullbore::pipeline {

Stage::Stage(nn::Block& block, int index, int stages, bool can_defer, Workspace& workspace)
    : block_(block),
      index_(index),
      sources_(block.skips().from),
      is_last_(index == stages - 1),
      can_defer_(can_defer),
      workspace_(workspace) {
  if (index > 0) sources_.insert(sources_.begin(), index - 1);
}

nn::Tensor Stage::run(const nn::Pass& pass, const std::vector<nn::Tensors>& by_source, int microbatch,
                      Send* pass_on) {
  nn::Tensors inputs = index_ == 0 ? pass.microbatch.inputs : nn::Tensors();
  for (const nn::Tensors& tensors : by_source) inputs.insert(inputs.end(), tensors.begin(), tensors.end());
  const nn::Tensors outputs = block_.forward(pass, inputs);
  if (is_last_) return outputs.at(0);

  nn::Tensors roots;
  auto next = outputs.begin();
  for (const auto& [block, tensors] : block_.skips().to) {
    FULLBORE_ASSERT(tensors <= outputs.end() - next, block_.name(), " has too few outputs for its skips");
    roots.push_back(pass_on(workspace_.mailboxes, {index_, block, microbatch}, {next, next + tensors}));
    next += tensors;
  }
  // The backward of a sum of roots waits for the gradients of all.
  nn::Tensor root = pass_on(workspace_.mailboxes, {index_, index_ + 1, microbatch}, {next, outputs.end()});
  for (const nn::Tensor& other : roots) root = root + other;
  return root;
}

void Stage::forward(int microbatch, const nn::Microbatch& data, std::optional<RandomKey> random) {
  Graph& graph = graphs_.emplace(microbatch, Graph{.pass = workspace_.pass(queue_, data)}).first->second;
  graph.pass.random = random.value_or(RandomKey()).with(index_);
  graph.pass.training = random.has_value();
  graph.pass.can_defer = can_defer_;
  graph.pass.journal = &graph.saved;
  for (const int source : sources_)
    graph.inputs.push_back(receive(workspace_.mailboxes, {source, index_, microbatch}));
  graph.root = run(graph.pass, graph.inputs, microbatch, send);
  if (!random) graphs_.erase(microbatch);
}

void Stage::forget(int microbatch) {
  Graph& graph = graphs_.at(microbatch);
  graph.root.reset();
  graph.saved.clear();
  for (const nn::Tensors& inputs : std::exchange(graph.inputs, {})) {
    KeptInputs& kept = graph.kept_inputs.emplace_back();
    for (const nn::Tensor& input : inputs)
      kept.emplace_back(graph.pass.save(input.defined() ? input.contiguous() : input),
                        nn::needs_gradient(input));
  }
}

void Stage::recompute(int microbatch) {
  Graph& graph = graphs_.at(microbatch);
  std::vector<nn::Tensors> inputs(sources_.size());
  for (size_t i = 0; i < sources_.size(); ++i) {
    for (const auto& [saved, needs_gradient] : graph.kept_inputs[i]) {
      const nn::Tensor input = saved.get();
      inputs[i].push_back(needs_gradient ? input.detach().requires_grad_() : input);
    }
    inputs[i] = return_gradients(workspace_.mailboxes, {sources_[i], index_, microbatch}, inputs[i]);
  }
  graph.root = run(graph.pass, inputs, microbatch, expect_gradients);
}

void Stage::input_gradient(int microbatch, bool weights_wait) {
  Graph& graph = graphs_.at(microbatch);
  // So that the backward frees each tensor as it is done with it.
  graph.pass.journal = nullptr;
  graph.saved.clear();

  queue_.open_entry(weights_wait);
  nn::backward(graph.root);
  graphs_.erase(microbatch);
  for (const int source : sources_) ensure_answer(workspace_.mailboxes, {source, index_, microbatch});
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
