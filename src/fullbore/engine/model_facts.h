#pragma once

#include <string>
#include <utility>
#include <vector>

#include "fullbore/base/json.h"
#include "fullbore/models/decoder.h"

namespace fullbore {

// Values under the names that a message gives them, the most telling first.
using Facts = std::vector<std::pair<std::string, Json>>;

// What makes two decoders the same function of the same weights. Dropout and initial values are no part of it.
Facts facts_of(const DecoderConfig& model);

}  // namespace fullbore
