#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "fullbore/base/error.h"
#include "fullbore/base/json.h"
#include "fullbore/io/safetensors.h"
#include "fullbore/optim/plain_state.h"

// The format of a checkpoint, which docs/checkpoints.md describes. Files of this version must stay readable.
namespace fullbore {

inline constexpr int kCheckpointVersion = 1;

// A file of a checkpoint is missing, or is not as it was written. The message names it.
class DamagedCheckpoint : public UserError {
 public:
  using UserError::UserError;
};

// A region is saved as one flat tensor for each of its *fields*.
enum class Field : uint8_t { Master, First, Second, FirstScales, SecondScales };

struct SavedRegion {
  Region region;
  std::map<Field, uint32_t> checksums;
};

// What one rank wrote.
struct Part {
  uint32_t header_checksum = 0;
  std::vector<SavedRegion> regions;
};

struct Manifest {
  int64_t step = 0;
  at::ScalarType moments = at::kFloat;
  Json run;                               // The caller's.
  std::map<std::string, uint32_t> files;  // The small files, with their checksums.
  std::vector<Part> parts;
};

std::vector<Field> fields_of(const Region& region, at::ScalarType moments);
// The tensor that holds a field of a part's `index`-th region.
TensorInfo tensor_of(size_t index, const Region& region, Field field, at::ScalarType moments);
// Of all that comes before the tensors in a part.
uint32_t header_checksum(const std::filesystem::path& part);

void to_json(Json& json, const Part& part);
void from_json(const Json& json, Part& part);

void write_manifest(const std::filesystem::path& folder, const Manifest& manifest);
// Throws DamagedCheckpoint, or a plain UserError for a later version.
Manifest read_manifest(const std::filesystem::path& folder);

// Calls `read`, and takes whatever it finds wrong with a file for damage.
template <class Read>
auto expecting_damage(const Read& read) {
  try {
    return read();
  } catch (const UserError& error) {
    throw DamagedCheckpoint(error.what());
  }
}

// Throws DamagedCheckpoint unless they are equal. `what` is a file, or a piece of one.
void compare_checksums(uint32_t found, uint32_t expected, const std::string& what);

// A whole file, or its start. Unlike read_text(), it does not wait on a pipe.
std::string read_start(const std::filesystem::path& path, int64_t most = INT64_MAX);

}  // namespace fullbore
