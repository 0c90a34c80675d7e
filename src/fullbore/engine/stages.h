#pragma once

#include <set>
#include <vector>

#include "fullbore/nn/block.h"
#include "fullbore/schedule/costs.h"
#include "fullbore/schedule/program.h"

namespace fullbore {

// What the rest of an engine needs its programs to do.
struct Demands {
  bool reduces_each_microbatch = false;
  bool keeps_gradient_order = false;
  std::vector<schedule::Cargo> swapped{schedule::Cargo::Weights};
};

// What the blocks say of their own times. A model is cut by these, so that no measurement moves a block.
std::vector<schedule::StageCost> estimated_costs(const nn::Model& model, const nn::Microbatch& typical);

// A model that is cut into stages, and what the passes must know of its blocks.
class Stages {
 public:
  Stages(const nn::Model& model, const nn::Microbatch& typical, std::vector<int> rank_of_stage,
         std::vector<int> stage_of_block);

  int ranks() const;
  // Whether tied blocks lie on different ranks, which then meet at the end of a step in any case.
  bool tie_ranks() const { return !tied_blocks_.empty(); }

  schedule::Costs costs(const std::vector<schedule::StageCost>& blocks, double latency) const;
  // Takes a generator's program through all the passes.
  schedule::Program compile(const schedule::Program& program, bool recompute, const Demands& demands) const;

 private:
  std::vector<int> rank_of_stage_;
  std::vector<int> stage_of_block_;
  std::set<int> tied_blocks_;  // To blocks on other ranks.
  std::set<int> undeferring_blocks_;
  std::set<int> lookup_blocks_;
  std::vector<schedule::Edge> skips_;  // Between blocks.
};

}  // namespace fullbore
