#include "fullbore/io/fingerprint.h"

#include <algorithm>
#include <iomanip>
#include <vector>

#include "fullbore/base/arithmetic.h"
#include "fullbore/base/random.h"
#include "fullbore/base/text.h"

// Checkpoints store the result, so no constant and no order here may change.
namespace fullbore {
namespace {

RandomKey with_all(RandomKey digest, const std::vector<int64_t>& facts) {
  for (const int64_t fact : facts) digest = digest.with(fact);
  return digest;
}

// A mask that hides nothing, and documents that are not kept apart, change no sample and leave no trace.
RandomKey with_part(RandomKey digest, const Rows& rows, int64_t first, int64_t count) {
  std::vector<int64_t> ids(count);
  rows.stream().read(first, ids);
  for (const int64_t offset : rows.stream().masked(first, count)) ids[offset] = ~ids[offset];
  digest = with_all(digest, ids);
  if (rows.packing() == Packing::Stream) return digest;
  return with_all(digest.with(static_cast<uint64_t>(rows.packing())), rows.stream().borders(first, count));
}

RandomKey digest_of(const Rows& rows) {
  constexpr int64_t kMaxTokensTakenWhole = int64_t{1} << 24;
  constexpr int64_t kPartTokens = 1 << 14;
  constexpr int64_t kParts = 256;
  const int64_t tokens = rows.stream().size();
  const bool whole = tokens <= kMaxTokensTakenWhole;
  const int64_t parts = whole ? ceil_div(tokens, kPartTokens) : kParts;
  const int64_t stride = whole ? kPartTokens : (tokens - kPartTokens) / (kParts - 1);

  RandomKey digest(tokens);
  for (int64_t part = 0; part < parts; ++part) {
    digest = with_part(digest, rows, part * stride, std::min(kPartTokens, tokens - part * stride));
  }
  return digest;
}

}  // namespace

std::string fingerprint_of(std::span<const Rows> sources, const Blend& blend) {
  RandomKey digest = digest_of(sources.front());
  for (const Rows& rows : sources.subspan(1)) digest = digest.with(digest_of(rows).bits());
  return cat(std::hex, std::setfill('0'), std::setw(16), with_all(digest, blend.shares()).bits());
}

}  // namespace fullbore
