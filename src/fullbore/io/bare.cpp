#include "fullbore/io/bare.h"

#include "fullbore/base/error.h"

namespace fullbore {
namespace {

// Small ids of 4 bytes, taken 2 bytes at a time, are all in the vocabulary, and every second one is zero.
bool looks_wider_than_two_bytes(std::string_view contents) {
  constexpr size_t kProbeBytes = 1024;
  if (contents.size() < kProbeBytes) return false;
  uint32_t used_bits = 0;
  for (size_t i = 0; i < kProbeBytes; i += 4) used_bits |= load_integer<uint32_t>(contents.data() + i);
  return used_bits != 0 && used_bits <= 0xffff;
}

}  // namespace

IntegerArray parse_bare(std::string_view contents, const std::string& source, int64_t vocabulary, int width) {
  if (width == 0) {
    width = vocabulary <= 1 << 16 ? 2 : 4;
    FULLBORE_REQUIRE(width != 2 || !looks_wider_than_two_bytes(contents), source,
                     " seems to hold ids wider than the 2 bytes that the vocabulary needs. "
                     "Give the width with --token-bytes.");
  }
  FULLBORE_REQUIRE(contents.size() % width == 0, source, " has ", contents.size(),
                   " bytes, which is no whole number of ", width,
                   "-byte tokens. It is truncated, or needs another --token-bytes.");
  return {.count = std::ssize(contents) / width, .width = width};
}

}  // namespace fullbore
