#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "fullbore/io/integers.h"

namespace fullbore {

// The ids in the contents of an llm.c token file, or nothing if they start with no magic number of llm.c's.
std::optional<IntegerArray> parse_llmc(std::string_view contents, const std::string& source);

}  // namespace fullbore
