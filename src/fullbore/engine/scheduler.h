#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fullbore/engine/stages.h"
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

// Whether other costs could give another program.
bool depends_on_costs(const ScheduleOptions& options, int ranks);

// The rank of each stage. A schedule file must be for so many ranks and microbatches.
std::vector<int> place_stages(const ScheduleOptions& options, int ranks, int microbatches);

// A step's compute actions, before any pass.
struct Orders {
  schedule::Program waiting;               // For a step that starts after the ranks have met.
  std::optional<schedule::Program> ahead;  // For one whose opening runs ahead. None without post-validation.
};

// The costs are those of the stages.
Orders generate_orders(const ScheduleOptions& options, const Stages& stages, int microbatches,
                       const schedule::Costs& costs);

// Cuts a model into stages, and takes a schedule through the passes to what the executor runs.
// It is deterministic, so every rank has its own and all agree.
class Scheduler {
 public:
  Scheduler(const nn::Model& model, const nn::Microbatch& typical, ScheduleOptions options, int ranks,
            int microbatches, Demands demands = {});

  // See Orders.
  const schedule::Phases& waiting() const { return waiting_; }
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
  schedule::Phases compile(const schedule::Program& program) const;

  ScheduleOptions options_;
  Demands demands_;
  int microbatches_;
  Stages stages_;
  schedule::Costs costs_;
  schedule::Phases waiting_;
  std::optional<schedule::Phases> ahead_;
  schedule::Program forwards_;
};

}  // namespace fullbore
