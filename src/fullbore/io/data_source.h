#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "fullbore/base/fields.h"

namespace fullbore {

// Token files that form one stream, and that stream's share of the samples.
struct DataSource {
  std::vector<std::filesystem::path> files;
  std::optional<double> weight;
};

// Reads a list, each element of which is a file's name or {"files": [NAME, ...], "weight": X}.
std::vector<DataSource> read_data_sources(const Fields& settings, const std::string& key);

}  // namespace fullbore
