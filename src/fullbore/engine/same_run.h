#pragma once

#include <optional>
#include <string>

#include "fullbore/checkpoint/hf_folder.h"
#include "fullbore/checkpoint/reader.h"
#include "fullbore/io/samples.h"
#include "fullbore/models/decoder.h"

// Compares a resumed run with the one that saved the checkpoint.
namespace fullbore {

// A run's *inputs*: the weights that it starts from, and all that decides which sample stands at a position.
Json identify_inputs(const HfFolder& model, const Samples& samples, const SampleOptions& options);

// A difference is a UserError that names it. The model may differ in dropout and in how it is spelled, and
// may come without weights.
void require_same_run(const DecoderConfig& model, const Json& inputs, const CheckpointReader& checkpoint);

// A warning about the settings that change what is learned. A flag may have been forgotten, or a default may
// have moved with the device or the layout.
std::optional<std::string> describe_changes(const Json& settings, const Json& saved_settings);

}  // namespace fullbore
