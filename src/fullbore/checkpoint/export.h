#pragma once

#include <c10/core/ScalarType.h>

#include <filesystem>
#include <optional>

#include "fullbore/checkpoint/reader.h"

namespace fullbore {

// Writes a Hugging Face folder with the checkpoint's small files, holding one tensor at a time. config.json
// must be among them, and gives the default dtype.
void export_checkpoint(CheckpointReader& checkpoint, const std::filesystem::path& folder,
                       std::optional<at::ScalarType> dtype = {});

}  // namespace fullbore
