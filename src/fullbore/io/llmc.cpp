#include "fullbore/io/llmc.h"

#include <algorithm>
#include <array>

#include "fullbore/base/error.h"

// A file is 256 integers of 4 bytes (magic number, version, count of tokens, zeros), and then the tokens.
namespace fullbore {

std::optional<IntegerArray> parse_llmc(std::string_view contents, const std::string& source) {
  struct Dialect {
    int32_t magic;
    int32_t version;
    int width;
  };
  constexpr std::array<Dialect, 2> kDialects{{{20240520, 1, 2}, {20240801, 7, 4}}};
  constexpr int64_t kHeaderBytes = 1024;
  const auto field = [&](int index) { return load_integer<int32_t>(contents.data() + 4 * index); };

  if (contents.size() < 4) return std::nullopt;
  const auto dialect = std::ranges::find(kDialects, field(0), &Dialect::magic);
  if (dialect == kDialects.end()) return std::nullopt;

  const int64_t data_bytes = std::ssize(contents) - kHeaderBytes;
  FULLBORE_REQUIRE(data_bytes >= 0, source, " is truncated within its llm.c header.");
  FULLBORE_REQUIRE(field(1) == dialect->version, source, " has the unknown llm.c version ", field(1),
                   "; its magic number goes with version ", dialect->version, ".");
  const int64_t count = field(2);
  FULLBORE_REQUIRE(count * dialect->width == data_bytes, source,
                   count * dialect->width > data_bytes ? " is truncated" : " is too long",
                   ": its llm.c header announces ", count, " tokens of ", dialect->width, " bytes, and ",
                   data_bytes, " bytes follow.");
  return IntegerArray{.offset = kHeaderBytes, .count = count, .width = dialect->width};
}

}  // namespace fullbore
