#include "fullbore/io/token_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string_view>
#include <vector>

#include "fullbore/base/error.h"

namespace fullbore {
namespace {

namespace fs = std::filesystem;

template <class Integer>
Integer load(const void* start, bool big_endian = false) {
  std::array<std::byte, sizeof(Integer)> bytes;
  std::memcpy(bytes.data(), start, bytes.size());
  if (big_endian) std::ranges::reverse(bytes);
  return std::bit_cast<Integer>(bytes);
}

// These share the ending .bin, and would pass for bare tokens.
void refuse_other_formats(const fs::path& path, std::string_view contents) {
  constexpr std::array<uint32_t, 2> kLlmcMagics{20240520, 20240801};
  constexpr std::string_view kAdvice = ", which Fullbore does not read. Save its tokens as a .npy file.";
  const fs::path index = fs::path(path).replace_extension(".idx");
  std::error_code ignored;
  FULLBORE_REQUIRE(!fs::exists(index, ignored), path.string(), " lies beside ", index.filename().string(),
                   ", so it is a Megatron dataset", kAdvice);
  FULLBORE_REQUIRE(
      contents.size() < 4 || std::ranges::count(kLlmcMagics, load<uint32_t>(contents.data())) == 0,
      path.string(), " has the header of an llm.c token file", kAdvice);
}

// Small ids of 4 bytes, taken 2 bytes at a time, are all in the vocabulary, and every second one is zero.
bool looks_wider_than_two_bytes(std::string_view contents) {
  constexpr size_t kProbeBytes = 1024;
  if (contents.size() < kProbeBytes) return false;
  uint32_t used_bits = 0;
  for (size_t i = 0; i < kProbeBytes; i += 4) used_bits |= load<uint32_t>(contents.data() + i);
  return used_bits != 0 && used_bits <= 0xffff;
}

IntegerArray parse_bare(const fs::path& path, std::string_view contents, int64_t vocabulary, int width) {
  refuse_other_formats(path, contents);
  if (width == 0) {
    width = vocabulary <= 1 << 16 ? 2 : 4;
    FULLBORE_REQUIRE(width != 2 || !looks_wider_than_two_bytes(contents), path.string(),
                     " seems to hold ids wider than the 2 bytes that the vocabulary needs. "
                     "Give the width with --token-bytes.");
  }
  FULLBORE_REQUIRE(contents.size() % width == 0, path.string(), " has ", contents.size(),
                   " bytes, which is no whole number of ", width,
                   "-byte tokens. It is truncated, or needs another --token-bytes.");
  return {.count = std::ssize(contents) / width, .width = width};
}

}  // namespace

TokenFile::TokenFile(const fs::path& path, int64_t vocabulary, int token_bytes)
    : path_(path), vocabulary_(vocabulary), file_(path) {
  FULLBORE_REQUIRE(
      token_bytes == 0 || token_bytes == 1 || token_bytes == 2 || token_bytes == 4 || token_bytes == 8,
      "--token-bytes must be 1, 2, 4 or 8, not ", token_bytes, ".");
  const std::string_view contents(reinterpret_cast<const char*>(file_.bytes().data()), file_.bytes().size());
  if (path.extension() == ".npy" || contents.starts_with(kNpyMagic)) {
    array_ = parse_npy(contents, path.string());
  } else {
    FULLBORE_REQUIRE(path.extension() == ".bin", path.string(),
                     " is not a token file: those end in .npy or .bin.");
    array_ = parse_bare(path, contents, vocabulary, token_bytes);
  }
  file_.evict(file_.bytes());
}

std::span<const std::byte> TokenFile::stored(int64_t first, int64_t count) const {
  return file_.bytes().subspan(array_.offset + first * array_.width, count * array_.width);
}

template <class Id>
void TokenFile::decode(int64_t first, std::span<int64_t> ids) const {
  const std::byte* start = stored(first, std::ssize(ids)).data();
  const bool big_endian = array_.big_endian;
  const auto limit = static_cast<uint64_t>(vocabulary_);
  for (size_t i = 0; i < ids.size(); ++i) {
    const auto id =
        +load<Id>(start + i * sizeof(Id), big_endian);  // Promoted, so that a byte prints as a number.
    if (static_cast<uint64_t>(id) >= limit) [[unlikely]] {
      throw UserError(cat(path_.string(), " has the id ", id, " at position ", first + i,
                          ", outside the model's vocabulary of ", vocabulary_,
                          ". Was it made with another tokenizer?"));
    }
    ids[i] = static_cast<int64_t>(id);
  }
}

void TokenFile::read(int64_t first, std::span<int64_t> ids) const {
  FULLBORE_ASSERT(first >= 0 && std::ssize(ids) <= size() - first, "Reading ", ids.size(),
                  " tokens from position ", first, " of ", size());
  const bool is_signed = array_.is_signed;
  switch (array_.width) {
    case 1:
      is_signed ? decode<int8_t>(first, ids) : decode<uint8_t>(first, ids);
      break;
    case 2:
      is_signed ? decode<int16_t>(first, ids) : decode<uint16_t>(first, ids);
      break;
    case 4:
      is_signed ? decode<int32_t>(first, ids) : decode<uint32_t>(first, ids);
      break;
    default:
      is_signed ? decode<int64_t>(first, ids) : decode<uint64_t>(first, ids);
  }
  file_.evict(stored(first, std::ssize(ids)));
}

void TokenFile::check_ids() const {
  constexpr int64_t kPiece = 1 << 18;
  std::vector<int64_t> ids(std::min(kPiece, size()));
  for (int64_t first = 0; first < size(); first += kPiece) {
    read(first, std::span(ids).first(std::min(kPiece, size() - first)));
  }
}

}  // namespace fullbore
