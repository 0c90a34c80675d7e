#pragma once

#include <memory>
#include <string>
#include <vector>

#include "fullbore/nn/metric.h"
#include "fullbore/nn/pass.h"
#include "fullbore/params/store.h"

namespace fullbore::nn {

// Estimated time of F, I and W on one microbatch, as the FLOP of a matrix product that takes as long.
struct BlockCost {
  double forward = 0;
  double input = 0;
  double weight = 0;
};

// A block's connections to blocks other than its two neighbours. Blocks are numbered in the model's order.
struct Skips {
  struct Outlet {
    int block;
    int tensors;
  };

  // Its inputs are those from the previous block, and then those from each of these.
  std::vector<int> from;
  // Its first outputs are dealt out to these in turn, and the rest go to the next block.
  std::vector<Outlet> to;
};

// The unit of a model: what stages are cut between, and what has its own graph for each microbatch. A model
// is a chain of blocks. Every rank builds all of them, which is cheap, since parameters get storage only
// where they run.
class Block {
 public:
  explicit Block(std::string name, Skips skips = {}) : name_(std::move(name)), skips_(std::move(skips)) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  const std::string& name() const { return name_; }
  const std::vector<std::shared_ptr<Parameter>>& parameters() const { return parameters_; }
  const ParameterUses& uses() const { return uses_; }
  const std::vector<Metric>& metrics() const { return metrics_; }
  const Skips& skips() const { return skips_; }

  // From the previous block's outputs. The last block returns one scalar, whose backward reports the loss.
  virtual Tensors forward(const Pass& pass, const Tensors& inputs) = 0;

  virtual BlockCost cost(const Microbatch& typical) const = 0;

  // A block that cannot defer all its weight gradients may add to them within its backward, which is then
  // always a B.
  virtual bool can_defer(const Microbatch& /*typical*/) const { return true; }

 protected:
  Parameter* declare(ParameterSpec spec) { return declare(std::make_shared<Parameter>(std::move(spec))); }
  // A parameter that another block declares too is tied.
  Parameter* declare(std::shared_ptr<Parameter> parameter) {
    return uses_.dense.emplace_back(parameters_.emplace_back(std::move(parameter)).get());
  }
  // One in which the block only looks up rows.
  Parameter* declare_table(std::shared_ptr<Parameter> table) {
    return uses_.tables.emplace_back(parameters_.emplace_back(std::move(table)).get());
  }
  void declare_metric(Metric metric) { metrics_.push_back(std::move(metric)); }

 private:
  std::string name_;
  Skips skips_;
  std::vector<std::shared_ptr<Parameter>> parameters_;
  ParameterUses uses_;
  std::vector<Metric> metrics_;
};

using Model = std::vector<std::unique_ptr<Block>>;

// Each one once, in the order of the blocks.
std::vector<Parameter*> parameters_of(const Model& model);
std::vector<Metric> metrics_of(const Model& model);

// For a model that only runs forward, and so needs neither gradients nor optimizer state.
Model frozen(Model model);

std::vector<BlockParameters> place_parameters(const Model& model, const std::vector<int>& rank_of_block);

}  // namespace fullbore::nn
