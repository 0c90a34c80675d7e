#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "fullbore/checkpoint/hf_folder.h"
#include "fullbore/engine/engine.h"
#include "fullbore/engine/settings.h"
#include "fullbore/io/samples.h"
#include "fullbore/optim/learning_rate.h"

namespace fullbore {

// One rank of `fullbore train`: a Hugging Face model, token files, and an engine between them.
// Every rank makes the same calls.
class Trainer {
 public:
  // Checks and loads everything, and writes nothing. See Settings.
  Trainer(Json settings, World world);

  // As JSON: the settings with their defaults, the sizes of model and data, the blocks of each rank, and
  // warnings.
  std::string describe() const;

  // Trains to the last step, and passes on each line of metrics.jsonl.
  void run(const std::function<void(const std::string&)>& on_step);

  // See Engine.
  void request_stop() { engine_->request_stop(); }
  std::string activity() const { return engine_->activity(); }

  // Rank 0 writes the folder.
  void export_model(const std::filesystem::path& folder);

  // The first step's gradients under the names of the export, on rank 0. It takes that step.
  std::map<std::string, at::Tensor> first_gradients();

 private:
  Batch batch(int64_t step) const;
  nn::Microbatch microbatch(int64_t step, int64_t index) const;
  void use_this_thread() const;

  Settings settings_;
  std::filesystem::path out_;
  at::Device device_;
  int threads_;
  HfFolder folder_;
  SampleOptions sampling_;
  Samples samples_;
  int64_t batch_size_;
  int64_t micro_batch_size_;
  LearningRate learning_rate_;
  EngineOptions options_;
  std::vector<HfTensor> tensors_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace fullbore
