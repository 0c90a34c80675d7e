#include "fullbore/base/json.h"

#include <algorithm>

#include "fullbore/base/error.h"
#include "support/errors.h"
#include "support/files.h"

namespace fullbore {
namespace {

TEST(Json, ReadsAFileWithAByteOrderMark) {
  const testing::TempFolder folder;
  EXPECT_EQ(read_json(folder.put("config.json", "\xef\xbb\xbf{\"layers\": 12}"))["layers"].get<int>(), 12);
}

TEST(Json, AnErrorNamesSourceAndPlace) {
  EXPECT_ERROR(UserError, parse_json("{\n  \"a\": 1,\n}", "config.json"),
               "config.json is not valid JSON at line 3, column 1: unexpected '}'");
  EXPECT_ERROR(UserError, parse_json("", "empty"), "line 1, column 1: unexpected end of input");
  EXPECT_ERROR(UserError, parse_json("[1e999]", "huge"), "huge is not valid JSON: number overflow");
  EXPECT_ERROR(UserError, parse_json(std::string("{}\0{}", 5), "padded"), "column 3: a zero byte");
}

TEST(Json, ExplainsPythonsNonFiniteNumbers) {
  for (const char* number : {"NaN", "Infinity", "-Infinity"}) {
    EXPECT_ERROR(UserError, parse_json(cat("{\"limit\": ", number, "}"), "config"),
                 "Python writes NaN and Infinity");
  }
  EXPECT_EQ(parse_json("\"NaN\"", "config").get<std::string>(), "NaN");
}

TEST(Json, BoundsNestingButNotBracketsInStrings) {
  const auto nested = [](size_t depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(parse_json(nested(100), "deep").is_array());
  EXPECT_ERROR(UserError, parse_json(nested(1'000'000), "deep"), "column 101: nested more than 100 deep");
  EXPECT_TRUE(parse_json("\"\\\"" + nested(1000) + "\"", "text").is_string());
}

TEST(Json, DamageGivesAUserErrorInPlainText) {
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    try {
      parse_json(testing::damage(R"({"a": [1, -2.5e30, null, true], "b": {"c": "d\n\u00e9"}})", random),
                 "damaged");
    } catch (const UserError& error) {
      ++refused;
      EXPECT_TRUE(std::ranges::all_of(std::string_view(error.what()), [](char c) {
        return c >= ' ' && c <= '~';
      })) << error.what();
    }
  }
  EXPECT_GT(refused, 2000);
}

}  // namespace
}  // namespace fullbore
