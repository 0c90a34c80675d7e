#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "fullbore/base/files.h"
#include "fullbore/io/npy.h"

namespace fullbore {

// A mapped file of token ids: a NumPy array (.npy) or bare little-endian integers (.bin). What has been read
// does not stay in the resident set. An id outside the vocabulary is a UserError that names file, position
// and id.
class TokenFile {
 public:
  // `token_bytes` is the width of an id in a .bin file. Zero means 2 if the vocabulary fits, and else 4.
  TokenFile(const std::filesystem::path& path, int64_t vocabulary, int token_bytes = 0);

  int64_t size() const { return array_.count; }

  // Fills `ids` from position `first` on. Any thread may call it.
  void read(int64_t first, std::span<int64_t> ids) const;

  // Reads the whole file, only to find a wrong id.
  void check_ids() const;

 private:
  template <class Id>
  void decode(int64_t first, std::span<int64_t> ids) const;
  std::span<const std::byte> stored(int64_t first, int64_t count) const;

  std::filesystem::path path_;
  int64_t vocabulary_;
  MappedFile file_;
  IntegerArray array_;
};

}  // namespace fullbore
