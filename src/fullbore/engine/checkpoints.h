#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fullbore/checkpoint/reader.h"
#include "fullbore/checkpoint/writer.h"
#include "fullbore/engine/engine.h"

namespace fullbore {

struct CheckpointOptions {
  std::filesystem::path root;
  int64_t save_every = 0;  // 0 is never.
  int64_t keep = 2;
  bool resume = false;
  std::function<void()> before_commit;  // See WriterOptions.
};

// Saves an engine and restores it. Every rank makes the same calls, between steps.
class Checkpoints {
 public:
  // Comes before the engine, which need not initialize weights that a checkpoint will replace.
  Checkpoints(CheckpointOptions options, const EngineOptions& engine, const World& world);

  bool has_one_to_resume() const { return !candidates_.empty(); }
  // Loads the newest that is whole, and returns the `run` that it was saved with. `accept` sees each before
  // its state is read, and may refuse it.
  Json resume(Engine& engine, const std::function<void(const CheckpointReader&)>& accept);
  int64_t resumed_from() const { return resumed_from_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  bool is_due(int64_t step, bool is_last) const {
    return options_.save_every > 0 && (is_last || step % options_.save_every == 0);
  }

  // See CheckpointWriter. The engine's progress is added to `run`.
  void save(Engine& engine, int64_t step, Json run, SmallFiles files);
  void finish();
  bool failed() const { return writer_ && writer_->failed(); }

 private:
  CheckpointOptions options_;
  at::ScalarType moments_;
  Team team_;
  // Where the backlog is bounded, a rank fetches at the pace of its disk. The others wait for it here, and
  // not in the next step, which has less patience.
  std::optional<Team> fetchers_;
  std::vector<std::filesystem::path> candidates_;
  int64_t resumed_from_ = 0;
  std::vector<std::string> warnings_;
  std::optional<CheckpointWriter> writer_;
};

}  // namespace fullbore
