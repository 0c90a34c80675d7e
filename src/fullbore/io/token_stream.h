#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "fullbore/io/token_file.h"

namespace fullbore {

// Token files one after another, read as one TokenFile is. A document ends where its file does.
class TokenStream {
 public:
  TokenStream(const std::vector<std::filesystem::path>& paths, int64_t vocabulary, int token_bytes);

  const std::vector<TokenFile>& files() const { return files_; }
  int64_t size() const { return starts_.back(); }

  void read(int64_t first, std::span<int64_t> ids) const;
  std::vector<int64_t> masked(int64_t first, int64_t count) const;
  std::vector<int64_t> borders(int64_t first, int64_t count) const;

 private:
  // The tokens of a range that one file holds.
  struct Part {
    const TokenFile& file;
    int64_t first;  // In the file.
    int64_t count;
    int64_t offset;  // From the start of the range.
  };

  std::vector<Part> parts(int64_t first, int64_t count) const;

  std::vector<TokenFile> files_;
  std::vector<int64_t> starts_{0};  // Of each file, and then the end of the last.
};

}  // namespace fullbore
