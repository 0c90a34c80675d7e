#include "fullbore/io/token_stream.h"

#include <algorithm>

#include "fullbore/base/error.h"

namespace fullbore {

TokenStream::TokenStream(const std::vector<std::filesystem::path>& paths, int64_t vocabulary,
                         int token_bytes) {
  FULLBORE_REQUIRE(!paths.empty(), "There is no data. Name a file with --data.");
  for (const std::filesystem::path& path : paths) {
    files_.emplace_back(path, vocabulary, token_bytes);
    starts_.push_back(size() + files_.back().size());
  }
}

void TokenStream::read(int64_t first, std::span<int64_t> ids) const {
  for (const Part& part : parts(first, std::ssize(ids)))
    part.file.read(part.first, ids.subspan(part.offset, part.count));
}

std::vector<int64_t> TokenStream::masked(int64_t first, int64_t count) const {
  std::vector<int64_t> offsets;
  for (const Part& part : parts(first, count)) {
    for (const int64_t offset : part.file.masked(part.first, part.count))
      offsets.push_back(part.offset + offset);
  }
  return offsets;
}

std::vector<int64_t> TokenStream::borders(int64_t first, int64_t count) const {
  std::vector<int64_t> found;
  for (const Part& part : parts(first, count)) {
    if (!found.empty()) found.pop_back();  // The end of the last file is the start of this one.
    const int64_t file_start = first + part.offset - part.first;
    for (const int64_t border : part.file.borders(part.first, part.count))
      found.push_back(file_start + border);
  }
  return found;
}

std::vector<TokenStream::Part> TokenStream::parts(int64_t first, int64_t count) const {
  FULLBORE_ASSERT(first >= 0 && count <= size() - first, "Reading ", count, " tokens from position ", first,
                  " of ", size());
  std::vector<Part> found;
  for (int64_t offset = 0; offset < count; offset += found.back().count) {
    const int64_t position = first + offset;
    const auto file = std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
    found.push_back({files_[file], position - starts_[file],
                     std::min(count - offset, starts_[file + 1] - position), offset});
  }
  return found;
}

}  // namespace fullbore
