#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "fullbore/io/blend.h"
#include "fullbore/io/data_source.h"
#include "fullbore/io/rows.h"

namespace fullbore {

struct SampleOptions {
  int64_t seq_len;
  int64_t vocabulary;
  int token_bytes = 0;  // As for TokenFile.
  bool shuffle = true;
  uint64_t seed = 0;
  // By default Whole for a stream with instruction data, and else Stream.
  std::optional<Packing> packing;
  // For evaluation: each sample comes once and in order, whatever the weights and `shuffle`. The last may be
  // partial, and every position after it is all padding, so batches need not divide the samples.
  bool once = false;
};

// Each int64 [count, seq_len], on the CPU.
struct Sequences {
  at::Tensor inputs;
  at::Tensor targets;  // kIgnoredTarget (-100) where no loss counts.
  // Undefined unless some source keeps documents apart. A token sees itself and as many tokens before it as
  // its position says, which is its place in its document's part of the row. Padding has position 0.
  at::Tensor positions;
};

// A *sample* is a row of a stream of token files. Sources with weights are a stream each, and are blended;
// sources without form one stream together. A run takes a stream's samples in an endless order, pass after
// pass, each shuffled anew. The sample at a *position* of the run depends on the seed alone, so ranks need
// not agree on anything and a resumed run needs only the position.
class Samples {
 public:
  // Checks every id and index entry of up to 2^28 tokens. Those of more are checked as they are read.
  Samples(const std::vector<DataSource>& sources, const SampleOptions& options);
  Samples(const std::vector<std::filesystem::path>& files, const SampleOptions& options)
      : Samples({DataSource{files}}, options) {}

  // Samples an epoch: as many as the streams hold together. In a blend, an epoch repeats a stream whose
  // weight is above its part of that number, and leaves some of the others for later.
  int64_t size() const;
  int64_t tokens() const;
  std::vector<std::string> warnings() const;

  // The samples at `count` positions from `first` on.
  Sequences sequences(int64_t first, int64_t count) const;
  // How many of their targets count. It reads no tokens.
  int64_t count_targets(int64_t first, int64_t count) const;

  // 16 hex digits by which a resumed run recognises its data, whatever the files' names and formats. They
  // cover the weights' ratios, and of each stream its length, packing, tokens, masks and any documents that
  // are kept apart: all of up to 2^24 tokens, and else evenly spread parts. Checkpoints store them, so they
  // must never change for the same data.
  std::string fingerprint() const;

 private:
  struct Sample {
    const TokenStream& stream;
    std::vector<Excerpt> excerpts;
  };

  Sample sample_at(int64_t position) const;
  bool keeps_documents_apart() const;

  SampleOptions options_;
  std::vector<Rows> streams_;
  Blend blend_;
};

}  // namespace fullbore
