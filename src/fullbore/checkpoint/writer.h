#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "fullbore/base/json.h"
#include "fullbore/checkpoint/team.h"
#include "fullbore/optim/plain_state.h"

namespace fullbore {

// Contents by name.
using SmallFiles = std::map<std::string, std::string>;

struct WriterOptions {
  at::ScalarType moments = at::kFloat;
  int64_t keep = 2;
  // Checkpoints after this step that an earlier run left are of no use, and go with the first save.
  int64_t resumed_from = 0;
  // Of states that have been fetched, and whose turn to be written has not come.
  int64_t most_waiting_bytes = INT64_MAX;
  // Called on rank 0, in the background, just before a checkpoint counts.
  std::function<void()> before_commit;
};

// Saves checkpoints in the background. Every rank makes the same calls.
class CheckpointWriter {
 public:
  CheckpointWriter(std::filesystem::path root, Team team, WriterOptions options);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  // Waits for the save under way, and drops its error.
  ~CheckpointWriter() = default;

  // Finishes the previous save, fetches each region on this thread, and returns while they are written. The
  // ranks' regions together hold each element once. `run` and `files` are taken from rank 0.
  void save(int64_t step, Json run, SmallFiles files, const std::vector<Region>& regions,
            const std::function<PlainState(const Region&)>& fetch);

  // Waits for the save under way. If that failed on any rank, it throws a RunError on all.
  void finish();
  // Whether finish() would throw at once. The ranks learn it at slightly different times.
  bool failed() const;

 private:
  struct Save;

  // Both return what went wrong, if anything did.
  std::exception_ptr write(Save& save);
  std::exception_ptr write_and_commit(Save& save);
  std::string write_part(Save& save) const;
  void commit(const Save& save, const std::vector<std::string>& parts) const;
  void prune(int64_t newest);

  std::filesystem::path root_;
  Team team_;
  WriterOptions options_;
  std::set<int64_t> written_;
  std::shared_future<std::exception_ptr> failure_;  // Last, so that its thread ends before the rest goes.
};

}  // namespace fullbore
