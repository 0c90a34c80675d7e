#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "fullbore/io/integers.h"

namespace fullbore {

// The ids in the contents of a file that holds nothing else. A `width` of zero means 2 bytes if the
// vocabulary fits, and else 4.
IntegerArray parse_bare(std::string_view contents, const std::string& source, int64_t vocabulary, int width);

}  // namespace fullbore
