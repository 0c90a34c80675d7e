#pragma once

#include <span>
#include <string>

#include "fullbore/io/blend.h"
#include "fullbore/io/rows.h"

namespace fullbore {

// See Samples::fingerprint.
std::string fingerprint_of(std::span<const Rows> sources, const Blend& blend);

}  // namespace fullbore
