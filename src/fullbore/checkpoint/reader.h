#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "fullbore/checkpoint/atlas.h"
#include "fullbore/checkpoint/manifest.h"
#include "fullbore/checkpoint/team.h"

namespace fullbore {

// One checkpoint, read in any layout. It opens only the parts that it needs, and checks every byte that it
// uses: a missing file or a wrong checksum is a DamagedCheckpoint.
class CheckpointReader {
 public:
  explicit CheckpointReader(std::filesystem::path folder);
  CheckpointReader(const CheckpointReader&) = delete;
  CheckpointReader& operator=(const CheckpointReader&) = delete;

  const std::filesystem::path& folder() const { return folder_; }
  int64_t step() const { return manifest_.step; }
  const Json& run() const { return manifest_.run; }
  std::map<std::string, std::string> files() const;

  // Masters are exact. So are moments, unless their type narrows or 8-bit ones come from another slice; those
  // are rounded to nearest. What was frozen has moments of zero.
  PlainState read(const Region& region, at::ScalarType moments);

 private:
  using Places = std::vector<Atlas::Place>;

  kernels::Moment read_moment(const Region& region, const Places& places, Field field, at::ScalarType type);
  at::Tensor read_field(const Atlas::Place& place, Field field);
  const std::map<std::string, int64_t>& offsets_in(size_t part);

  std::filesystem::path folder_;
  Manifest manifest_;
  Atlas atlas_;
  // Where the tensors of a part start. The files are not kept open, as there may be thousands.
  std::map<size_t, std::map<std::string, int64_t>> offsets_;
};

// The checkpoints that rank 0 sees under `root`, newest first.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& root, const Team& team);

// Calls `load` on every rank with one of the folders after another, until no rank meets damage. Returns a
// warning for each that it passed over. If none is whole, that is a UserError.
std::vector<std::string> load_first_whole(const std::vector<std::filesystem::path>& folders, const Team& team,
                                          const std::function<void(CheckpointReader&)>& load);

}  // namespace fullbore
