#include "fullbore/io/samples.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <iomanip>

#include "fullbore/base/arithmetic.h"
#include "fullbore/base/error.h"
#include "fullbore/io/permutation.h"

namespace fullbore {
namespace {

constexpr int64_t kMaxTokensCheckedAtOnce = int64_t{1} << 28;

}  // namespace

Samples::Samples(const std::vector<std::filesystem::path>& paths, const SampleOptions& options)
    : options_(options) {
  FULLBORE_REQUIRE(!paths.empty(), "There is no data. Name a file with --data.");
  FULLBORE_REQUIRE(options.seq_len > 0, "--seq-len must be positive, not ", options.seq_len, ".");
  for (const std::filesystem::path& path : paths) {
    files_.emplace_back(path, options.vocabulary, options.token_bytes);
    starts_.push_back(tokens() + files_.back().size());
  }
  FULLBORE_REQUIRE(tokens() > options.seq_len, "Too little data: ", paths.front().string(),
                   paths.size() > 1 ? " and the other files have " : " has ", tokens(),
                   " tokens, and one sample takes ", options.seq_len,
                   " and one more. Add data, or lower --seq-len.");
  if (tokens() <= kMaxTokensCheckedAtOnce) {
    for (const TokenFile& file : files_) file.check_ids();
  }
}

at::Tensor Samples::read(int64_t first, int64_t count) const {
  FULLBORE_ASSERT(first >= 0 && count >= 0, "Reading ", count, " samples from position ", first);
  const int64_t length = options_.seq_len + 1;
  at::Tensor batch = at::empty({count, length}, at::kLong);
  const std::span ids(batch.data_ptr<int64_t>(), batch.numel());
  for (int64_t row = 0; row < count; ++row) {
    read_stream(sample_at(first + row) * options_.seq_len, ids.subspan(row * length, length));
  }
  return batch;
}

std::string Samples::fingerprint() const {
  constexpr int64_t kMaxTokensTakenWhole = int64_t{1} << 24;
  constexpr int64_t kPartTokens = 1 << 14;
  constexpr int64_t kParts = 256;
  const bool whole = tokens() <= kMaxTokensTakenWhole;
  const int64_t parts = whole ? ceil_div(tokens(), kPartTokens) : kParts;
  const int64_t stride = whole ? kPartTokens : (tokens() - kPartTokens) / (kParts - 1);

  RandomKey digest(tokens());
  std::vector<int64_t> ids;
  for (int64_t part = 0; part < parts; ++part) {
    ids.resize(std::min(kPartTokens, tokens() - part * stride));
    read_stream(part * stride, ids);
    for (const int64_t id : ids) digest = digest.with(id);
  }
  return cat(std::hex, std::setfill('0'), std::setw(16), digest.bits());
}

int64_t Samples::sample_at(int64_t position) const {
  const int64_t epoch = position / size();
  const int64_t index = position % size();
  return options_.shuffle ? permute(index, size(), RandomKey(options_.seed).with("samples").with(epoch))
                          : index;
}

void Samples::read_stream(int64_t first, std::span<int64_t> ids) const {
  while (!ids.empty()) {
    const auto file = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1;
    const int64_t count = std::min<int64_t>(std::ssize(ids), starts_[file + 1] - first);
    files_[file].read(first - starts_[file], ids.first(count));
    ids = ids.subspan(count);
    first += count;
  }
}

}  // namespace fullbore
