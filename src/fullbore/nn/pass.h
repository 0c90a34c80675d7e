#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "fullbore/base/random.h"
#include "fullbore/memory/saved.h"
#include "fullbore/nn/autograd.h"
#include "fullbore/nn/peers.h"
#include "fullbore/nn/weight_gradients.h"
#include "fullbore/params/runtime.h"

namespace fullbore::nn {

struct Microbatch {
  Tensors inputs;  // Of the first block.
  Tensor targets;
  int64_t first_sample = 0;  // Its place in the step's whole batch, which keys its dropout.
  // For a language model whose rows are not one text from its start: each token's place in its own text.
  Tensor positions;
};

// The loss of a step, to which the last block adds.
//
// In training, only a backward may use it. A forward then has no effect beyond its own graph, so it can be
// run again, or be run before the previous step has settled the loss scale.
struct StepLoss {
  float gradient_scale = 1;  // The gradient of each term: the loss scale over the step's count of terms.
  Tensor bins;               // The exact sum of the terms.
  std::map<std::string, Tensor> counters;  // Of each Metric, by name.
};

// What one block needs to run one microbatch. It outlives the graph that the forward builds.
struct Pass {
  const Runtime& runtime;
  Peers& peers;
  SavedTensors& saved;
  WeightGradientQueue& queue;
  const StepLoss& loss;
  Microbatch microbatch;
  RandomKey random;          // Of this block in this step.
  bool can_defer = true;     // As the block has said.
  bool training = true;      // Otherwise nothing is dropped, and no backward follows.
  Tensors* cache = nullptr;  // While text is generated: what the block keeps from token to token.
  std::vector<Saved>* journal = nullptr;  // Gets what a forward saves.

  const kernels::Kernels& kernels() const { return runtime.kernels; }
  Tensor empty(at::IntArrayRef sizes, at::ScalarType type) const { return runtime.pool.empty(sizes, type); }
  // None for none.
  Tensor empty_like(const Tensor& tensor) const {
    return tensor.defined() ? runtime.pool.empty_like(tensor) : tensor;
  }
  Saved save(const Tensor& tensor) const {
    Saved handle = saved.save(tensor);
    if (journal != nullptr) journal->push_back(handle);
    return handle;
  }

  // Adds fp32 terms to the step's loss.
  void report(const Tensor& losses) const { runtime.optimizer_kernels.add_exactly(losses, loss.bins); }
};

// [..., H] as [rows, H]. None for none.
inline Tensor as_rows(const Tensor& tensor) { return tensor.defined() ? tensor.flatten(0, -2) : tensor; }

// For parameters that a layer may lack.
inline bool trains(const Parameter* parameter) { return parameter != nullptr && parameter->trainable(); }
inline Tensor weight_of(const Parameter* parameter) {
  return parameter != nullptr ? parameter->weight() : Tensor();
}

}  // namespace fullbore::nn
