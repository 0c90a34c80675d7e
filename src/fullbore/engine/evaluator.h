#pragma once

#include <functional>
#include <memory>
#include <string>

#include "fullbore/checkpoint/hf_folder.h"
#include "fullbore/engine/feed.h"
#include "fullbore/engine/settings.h"

namespace fullbore {

// One rank of `fullbore eval`. Its model is frozen, so it holds no gradients and no optimizer state.
// Every rank makes the same calls.
class Evaluator {
 public:
  Evaluator(Json settings, World world);

  // As JSON: the settings with their defaults, the number of samples, and warnings.
  std::string describe() const;
  // Passes on the totals so far after each batch, as JSON.
  void run(const std::function<void(const std::string&)>& on_batch);
  std::string activity() const { return engine_->activity(); }

 private:
  Settings settings_;
  Processor processor_;
  HfFolder folder_;
  SampleOptions sampling_;
  Feed feed_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace fullbore
