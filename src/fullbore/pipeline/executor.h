#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "fullbore/base/guarded.h"
#include "fullbore/nn/block.h"
#include "fullbore/params/store.h"
#include "fullbore/pipeline/links.h"
#include "fullbore/pipeline/stage.h"
#include "fullbore/schedule/program.h"

namespace fullbore::pipeline {

// What one action took. A B is recorded as its I and its W.
struct Record {
  schedule::Action action;
  double start;  // After any wait for its inputs.
  double end;
  int64_t saved_bytes;  // What it added to the rank's saved tensors.
};

// Runs a rank's part of any lowered program that has its transfers, reductions and swaps of weights.
class Executor {
 public:
  // Collective. Later programs must place the blocks as this one does.
  Executor(const nn::Model& model, const nn::Microbatch& typical, const schedule::Program& program,
           const Runtime& runtime, Mesh& mesh, ParameterStore& parameters);

  // A step's actions may come in several calls. `random` is the step's key. An evaluation has none.
  void run(std::span<const schedule::Action> actions, std::span<const nn::Microbatch> microbatches,
           std::optional<RandomKey> random);
  // Undoes the actions run so far in this step: forwards, and transfers that all complete.
  void discard();
  // Checks that the step has left nothing behind.
  void finish_step() const;

  nn::StepLoss& loss() { return workspace_.loss; }
  Links& links() { return links_; }
  nn::Peers& peers() { return workspace_.peers; }
  // The action under way, or the one that failed. Any thread may ask.
  std::optional<schedule::Action> current() const { return *current_.lock(); }
  double seconds_waited() const { return workspace_.mailboxes.seconds_waited(); }

  // While recording, a GPU is waited for after each action.
  void set_recording(bool recording) { recording_ = recording; }
  std::vector<Record> take_records() { return std::exchange(records_, {}); }

 private:
  void perform(const schedule::Action& action, std::span<const nn::Microbatch> microbatches,
               std::optional<RandomKey> random);
  void swap(const schedule::Action& action, Stage& stage);

  // Runs the work, and records it as `op`.
  template <class Work>
  void compute(schedule::Op op, const schedule::Action& action, const Work& work);

  std::vector<int> rank_of_stage_;
  ParameterStore& parameters_;
  Links links_;
  Workspace workspace_;
  std::map<int, Stage> stages_;
  Guarded<std::optional<schedule::Action>> current_;
  bool recording_ = false;
  std::vector<Record> records_;
};

}  // namespace fullbore::pipeline
