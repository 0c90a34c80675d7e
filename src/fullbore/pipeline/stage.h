#pragma once

#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "fullbore/nn/block.h"
#include "fullbore/pipeline/mailboxes.h"

namespace fullbore::pipeline {

// What the stages of a rank share.
struct Workspace {
  const Runtime& runtime;
  nn::Peers peers;
  SavedTensors saved;
  nn::StepLoss loss;
  Mailboxes mailboxes;

  nn::Pass pass(nn::WeightGradientQueue& queue, const nn::Microbatch& microbatch) {
    return {runtime, peers, saved, queue, loss, microbatch, RandomKey()};
  }
};

// One block as a stage of a lowered program: its graphs, one for each microbatch between F and I, and its
// queue of weight gradients between I and W.
class Stage {
 public:
  Stage(nn::Block& block, int index, int stages, bool can_defer, Workspace& workspace);

  // `random` is the step's key. An evaluation has none, and keeps no graph.
  void forward(int microbatch, const nn::Microbatch& data, std::optional<RandomKey> random);
  // Drops the graph but for its inputs, from which recompute() builds it again.
  void forget(int microbatch);
  void recompute(int microbatch);
  void input_gradient(int microbatch, bool weights_wait);
  void weight_gradient();
  // Of an input_gradient() whose weights do not wait, ahead of those that do.
  void own_weight_gradient();

  // These only start the move. See schedule::Cargo.
  void park_activations(int microbatch);
  void fetch_activations(int microbatch) const;
  void park_operands(int microbatch) const;
  void fetch_operands(int microbatch) const;

  // Undoes the forwards of a step that has had no backward.
  void discard() { graphs_.clear(); }
  void expect_finished() const;

 private:
  using KeptInputs = std::vector<std::pair<Saved, bool>>;  // Each says if it needs a gradient.
  using Send = nn::Tensor(Mailboxes&, const Address&, const nn::Tensors&);

  struct Graph {
    nn::Pass pass;
    std::vector<nn::Tensors> inputs;  // By source.
    nn::Tensor root;
    std::vector<Saved> saved;
    std::vector<KeptInputs> kept_inputs;  // Once forgotten.
  };

  const nn::WeightGradientQueue::Entry& entry_of(int microbatch) const;
  // Runs the block on the inputs from each source, and returns the root of its graph.
  nn::Tensor run(const nn::Pass& pass, const std::vector<nn::Tensors>& by_source, int microbatch,
                 Send* pass_on);

  nn::Block& block_;
  int index_;
  std::vector<int> sources_;  // The stages that feed it, in the order of its inputs.
  bool is_last_;
  bool can_defer_;
  Workspace& workspace_;
  nn::WeightGradientQueue queue_;
  std::deque<int> waiting_;  // The microbatches of its entries.
  std::map<int, Graph> graphs_;
};

}  // namespace fullbore::pipeline
