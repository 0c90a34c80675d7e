#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fullbore/checkpoint/hf_folder.h"
#include "fullbore/engine/checkpoints.h"
#include "fullbore/engine/engine.h"
#include "fullbore/engine/feed.h"
#include "fullbore/engine/settings.h"
#include "fullbore/optim/learning_rate.h"

namespace fullbore {

// One rank of `fullbore train`: a Hugging Face model, token files, and an engine between them.
// Every rank makes the same calls.
class Trainer {
 public:
  // Checks and loads everything, and writes nothing. See Settings.
  Trainer(Json settings, const World& world);

  // As JSON: the settings with their defaults, the sizes and fingerprints of model and data, the blocks of
  // each rank, the step that was resumed from, and warnings.
  std::string describe() const;

  // Passes on each line of metrics.jsonl. True if it reached the last step, and false if it stopped on
  // request, with a checkpoint of that step on disk. Checkpoints carry the `companions` for an export.
  bool run(const std::function<void(const std::string&)>& on_step, const SmallFiles& companions = {});

  // See Engine.
  void request_stop() { engine_->request_stop(); }
  std::string activity() const;

  // Rank 0 writes the folder.
  void export_model(const std::filesystem::path& folder);

  // The first step's gradients under the names of the export, on rank 0. It takes that step.
  std::map<std::string, at::Tensor> first_gradients();

 private:
  Batch batch(int64_t step) const;
  int64_t position_after(int64_t step) const;
  bool validates_after(int64_t step) const;
  void validate(StepResult& result);
  void resume();
  void save(int64_t step, SmallFiles files, bool waits);

  Settings settings_;
  std::filesystem::path out_;
  Processor processor_;
  HfFolder folder_;
  SampleOptions sampling_;
  Feed feed_;
  LearningRate learning_rate_;
  std::optional<Feed> validation_;
  int64_t validate_every_ = 0;
  EngineOptions options_;
  std::vector<HfTensor> tensors_;
  std::unique_ptr<Checkpoints> checkpoints_;
  std::unique_ptr<Engine> engine_;

  Json inputs_;  // These two are described in same_run.h.
  std::optional<std::string> changes_;
  int64_t start_position_ = 0;  // The samples that were taken before this process's first step.
  std::atomic<int64_t> saving_step_ = 0;
};

}  // namespace fullbore
