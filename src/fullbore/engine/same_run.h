#pragma once

#include "fullbore/checkpoint/reader.h"
#include "fullbore/io/samples.h"
#include "fullbore/models/decoder.h"

// What must not change when a run is resumed. A difference is a UserError that names it.
namespace fullbore {

// All that decides which sample stands at a position.
Json identify_data(const Samples& samples, const SampleOptions& options);

void require_same_data(const Json& now, const Json& saved, const std::filesystem::path& checkpoint);

// Compares with the checkpoint's config.json. Dropout and initial values may differ, as may the spelling.
void require_same_model(const DecoderConfig& model, const CheckpointReader& checkpoint);

}  // namespace fullbore
