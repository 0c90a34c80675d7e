#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "fullbore/base/files.h"
#include "fullbore/io/token_layout.h"

namespace fullbore {

// A mapped file of token ids: NumPy's (.npy), datatrove's (.ds), or Megatron's, llm.c's or bare ones (.bin).
// Any thread may read it, and what has been read does not stay in the resident set. An id outside the
// vocabulary is a UserError that names file, position and id.
class TokenFile {
 public:
  // `token_bytes` is the width of an id where the format does not give it. Zero means 2 if the vocabulary
  // fits, and else 4.
  TokenFile(const std::filesystem::path& path, int64_t vocabulary, int token_bytes = 0);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return layout_.ids.count; }
  bool has_documents() const { return layout_.documents != nullptr; }
  bool has_instructions() const { return layout_.instructions; }

  // Fills `ids` from position `first` on.
  void read(int64_t first, std::span<int64_t> ids) const;
  // Those of `count` tokens that are not to be learnt, as offsets from `first`.
  std::vector<int64_t> masked(int64_t first, int64_t count) const;
  // The start of each document that holds one of `count` tokens, and then the end of the last.
  std::vector<int64_t> borders(int64_t first, int64_t count) const;

  // Reads the whole file and its index, only to find a mistake.
  void check() const;

 private:
  template <class Id>
  void decode(int64_t first, std::span<int64_t> ids) const;
  std::span<const std::byte> stored(int64_t first, int64_t count) const;

  std::filesystem::path path_;
  int64_t vocabulary_;
  MappedFile file_;
  TokenLayout layout_;
};

}  // namespace fullbore
