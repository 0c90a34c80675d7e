#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "fullbore/base/files.h"

namespace fullbore {

// A file without a name, so only this process can open it, and it vanishes however the process ends. Any
// thread may use it.
class ScratchFile {
 public:
  explicit ScratchFile(std::filesystem::path folder);

  // The offset of room for so many bytes, until it is given back.
  int64_t take(int64_t bytes);
  void give_back(int64_t offset, int64_t bytes);

  void write(int64_t offset, std::span<const std::byte> bytes) const;
  void read(int64_t offset, std::span<std::byte> bytes) const;

 private:
  std::filesystem::path folder_;
  FileDescriptor descriptor_;

  std::mutex mutex_;
  std::map<int64_t, std::vector<int64_t>> vacant_;  // Offsets, by size class.
  int64_t end_ = 0;
};

}  // namespace fullbore
