#pragma once

#include <map>
#include <vector>

#include "fullbore/nn/block.h"
#include "fullbore/pipeline/mailboxes.h"

namespace fullbore::pipeline {

// What the stages of a rank share.
struct Workspace {
  const Runtime& runtime;
  SavedTensors saved;
  nn::StepLoss loss;
  Mailboxes mailboxes;
};

// One block as a stage of a lowered program: its graphs, one for each microbatch between F and I, and its
// queue of weight gradients between I and W.
class Stage {
 public:
  Stage(nn::Block& block, int index, int stages, Workspace& workspace)
      : block_(block), index_(index), is_last_(index == stages - 1), workspace_(workspace) {}

  // `random` is the step's key.
  void forward(int microbatch, const nn::Microbatch& data, RandomKey random);
  // Drops the graph but for its inputs, from which recompute() builds it again.
  void forget(int microbatch);
  void recompute(int microbatch);
  void input_gradient(int microbatch);
  void weight_gradient();
  // Of the latest input_gradient(), ahead of those that wait.
  void own_weight_gradient();

  // Undoes the forwards of a step that has had no backward.
  void discard() { graphs_.clear(); }
  void expect_finished() const;

 private:
  struct Graph {
    nn::Pass pass;
    nn::Tensors inputs;
    nn::Tensor root;
    std::vector<Saved> kept;  // The inputs again, which makes them count as saved.
  };

  bool is_first() const { return index_ == 0; }
  Address inbound(int microbatch) const { return {index_ - 1, index_, microbatch}; }
  Address outbound(int microbatch) const { return {index_, index_ + 1, microbatch}; }

  nn::Block& block_;
  int index_;
  bool is_last_;
  Workspace& workspace_;
  nn::WeightGradientQueue queue_;
  std::map<int, Graph> graphs_;
};

}  // namespace fullbore::pipeline
