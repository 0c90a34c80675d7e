#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "fullbore/nn/block.h"
#include "fullbore/schedule/generate.h"
#include "fullbore/schedule/passes.h"

namespace fullbore {

// Whether a rank starts the next step's forwards before the gradient's norm is known. Auto does where the
// simulator finds the meeting at the optimizer worth avoiding.
enum class PostValidation : uint8_t { Auto, On, Off };

struct ScheduleOptions {
  std::string kind = "1f1b";
  std::optional<schedule::Program> program;  // In place of a kind.
  int chunks = 0;                            // Stages a rank. 0 is the kind's default.
  std::vector<int> rank_of_block;            // Empty, to cut the model by cost.
  std::optional<double> memory;              // A limit, as a multiple of what 1F1B saves.
  bool recompute = false;
  PostValidation post_validation = PostValidation::Auto;
};

// What the rest of an engine needs its programs to do.
struct Demands {
  bool reduces_each_microbatch = false;
  bool keeps_gradient_order = false;
  std::vector<schedule::Cargo> swapped{schedule::Cargo::Weights};
};

// Cuts a model into stages, and takes a schedule through the passes to what the executor runs.
// It is deterministic, so every rank has its own and all agree.
class Scheduler {
 public:
  Scheduler(const nn::Model& model, const nn::Microbatch& typical, ScheduleOptions options, int ranks,
            int microbatches, Demands demands = {});

  // For a step that starts after the ranks have met.
  const schedule::Phases& waiting() const { return waiting_; }
  // For a step whose opening runs ahead. None without post-validation.
  const std::optional<schedule::Phases>& ahead() const { return ahead_; }
  // For an evaluation.
  const schedule::Program& forwards() const { return forwards_; }

  const std::vector<int>& rank_of_block() const { return waiting_.rest.rank_of_stage; }

  // Of the stages, as last planned with.
  const schedule::Costs& costs() const { return costs_; }
  // Whether measured costs could give another program.
  bool wants_costs() const;
  // Plans again. The blocks stay where they are, and so does all else if it throws.
  void plan(const std::vector<schedule::StageCost>& blocks, double latency);

 private:
  schedule::Program generate(const schedule::Costs& costs, schedule::Objective objective) const;
  schedule::Phases compile(const schedule::Program& program) const;

  ScheduleOptions options_;
  Demands demands_;
  schedule::Request request_;
  int stages_;
  std::set<int> tied_blocks_;  // To blocks on other ranks, which then meet at the end of a step in any case.
  std::set<int> undeferring_blocks_;
  std::set<int> lookup_blocks_;
  std::vector<schedule::Edge> skips_;  // Between blocks.
  std::vector<int> stage_of_block_;
  schedule::Costs costs_;
  schedule::Phases waiting_;
  std::optional<schedule::Phases> ahead_;
  schedule::Program forwards_;
};

}  // namespace fullbore
