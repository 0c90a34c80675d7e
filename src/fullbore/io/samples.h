#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "fullbore/io/token_file.h"

namespace fullbore {

struct SampleOptions {
  int64_t seq_len;
  int64_t vocabulary;
  int token_bytes = 0;  // As for TokenFile.
  bool shuffle = true;
  uint64_t seed = 0;
};

// Token files, in order, form one *stream*. With S = seq_len, *sample* n is its tokens n S to n S + S
// inclusive. A run takes samples in an endless order, epoch after epoch, each shuffled anew. The sample at a
// *position* of that order depends on the seed alone, so ranks need not agree on anything and a resumed run
// needs only the position.
class Samples {
 public:
  // Checks every id of a stream of up to 2^28 tokens. Those of a longer one are checked as they are read.
  Samples(const std::vector<std::filesystem::path>& paths, const SampleOptions& options);

  // Samples an epoch.
  int64_t size() const { return (tokens() - 1) / options_.seq_len; }
  int64_t tokens() const { return starts_.back(); }

  // The samples at `count` positions from `first` on: int64 [count, seq_len + 1] on the CPU.
  at::Tensor read(int64_t first, int64_t count) const;

  // 16 hex digits by which a resumed run recognises its data, whatever the files' names and formats. They
  // cover the stream's length and its tokens: all of up to 2^24, and else evenly spread parts.
  // Checkpoints store them, so they must never change for the same data.
  std::string fingerprint() const;

 private:
  int64_t sample_at(int64_t position) const;
  void read_stream(int64_t first, std::span<int64_t> ids) const;

  SampleOptions options_;
  std::vector<TokenFile> files_;
  std::vector<int64_t> starts_{0};  // Of each file in the stream, and then its end.
};

}  // namespace fullbore
