#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "fullbore/base/files.h"

namespace fullbore {

// A mapped file that says where the documents of a token file end. It may have billions of entries, so they
// are searched in place, and checked as they are met.
class DocumentIndex {
 public:
  virtual ~DocumentIndex() = default;

  // The *borders* of the documents that hold the tokens from `first` up to `end`: the start of each, and then
  // the end of the last. Empty documents are left out.
  std::vector<int64_t> borders(int64_t first, int64_t end) const;

  // Reads the whole index, only to find a wrong entry.
  virtual void check() const;

 protected:
  explicit DocumentIndex(const std::filesystem::path& path) : path_(path), file_(path) {}

  virtual int64_t documents() const = 0;
  // In tokens. The last document ends where the token file does.
  virtual int64_t end_of(int64_t document) const = 0;

  const std::filesystem::path& path() const { return path_; }
  std::span<const std::byte> bytes() const { return file_.bytes(); }
  void evict() const { file_.evict(file_.bytes()); }

 private:
  int64_t checked_end(int64_t document, int64_t start) const;

  std::filesystem::path path_;
  MappedFile file_;
};

}  // namespace fullbore
