#pragma once

#include <cstdint>

#include "fullbore/base/fields.h"
#include "fullbore/models/rotary.h"

// transformers 4 spells the rotary settings as rope_theta and rope_scaling, and 5 as rope_parameters.
namespace fullbore {

RotaryConfig read_rotary(const Fields& config, int64_t context, double default_theta);

// Writes both spellings, since version 4 reads the other as theta 10000 without a word.
void write_rotary(const RotaryConfig& rotary, Json& config);

}  // namespace fullbore
