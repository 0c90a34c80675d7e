#include "fullbore/pipeline/stage.h"

#include "fullbore/base/error.h"
#include "fullbore/pipeline/transfer.h"

namespace fullbore::pipeline {

void Stage::forward(int microbatch, const nn::Microbatch& data, RandomKey random) {
  const nn::Pass pass{workspace_.runtime, workspace_.saved, queue_, workspace_.loss, data,
                      random.with(index_)};
  Graph& graph = graphs_.emplace(microbatch, Graph{.pass = pass}).first->second;
  graph.inputs = is_first() ? data.inputs : receive(workspace_.mailboxes, inbound(microbatch));
  const nn::Tensors outputs = block_.forward(graph.pass, graph.inputs);
  graph.root = is_last_ ? outputs.at(0) : send(workspace_.mailboxes, outbound(microbatch), outputs);
}

void Stage::forget(int microbatch) {
  Graph& graph = graphs_.at(microbatch);
  for (const nn::Tensor& input : graph.inputs) {
    if (input.defined() && input.is_contiguous()) graph.kept.push_back(workspace_.saved.save(input));
  }
  graph.root.reset();
}

void Stage::recompute(int microbatch) {
  Graph& graph = graphs_.at(microbatch);
  const nn::Tensors outputs = block_.forward(graph.pass, graph.inputs);
  graph.root =
      is_last_ ? outputs.at(0) : expect_gradients(workspace_.mailboxes, outbound(microbatch), outputs);
}

void Stage::input_gradient(int microbatch) {
  nn::backward(graphs_.at(microbatch).root);
  graphs_.erase(microbatch);
  if (!is_first()) ensure_answer(workspace_.mailboxes, inbound(microbatch));
  queue_.close_entry();
}

void Stage::weight_gradient() { nn::accumulate(workspace_.runtime.kernels, queue_.take_oldest()); }

void Stage::own_weight_gradient() { nn::accumulate(workspace_.runtime.kernels, queue_.take_newest()); }

void Stage::expect_finished() const {
  FULLBORE_ASSERT(graphs_.empty(), "The step ended before the backward of ", block_.name());
  queue_.expect_empty();
}

}  // namespace fullbore::pipeline
