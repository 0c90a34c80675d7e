#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "fullbore/io/safetensors.h"

namespace fullbore {

// The weights in a Hugging Face folder: model.safetensors, or shards and their index. Opening it reads the
// headers alone, so a rank touches only the tensors that it asks for.
class WeightFolder {
 public:
  // False for a folder with only a configuration. Weights in a form that cannot be read (pickles, shards
  // without an index) are a UserError, so that nobody starts from random weights by accident.
  static bool has_weights(const std::filesystem::path& folder);

  explicit WeightFolder(const std::filesystem::path& folder);

  const std::map<std::string, TensorInfo>& tensors() const { return tensors_; }

  // A new CPU tensor. Any thread may call it.
  at::Tensor read(const std::string& name, std::optional<RowRange> rows = {}) const;

 private:
  using Shard = std::shared_ptr<const SafetensorsFile>;

  void add_indexed_shards();
  void add_unclaimed_tensors(const Shard& shard);

  std::filesystem::path folder_;
  std::map<std::string, TensorInfo> tensors_;
  std::map<std::string, Shard> homes_;
};

// Calls `fetch` once a tensor, in the order given, and holds one tensor at a time. Makes the folder if need
// be, and replaces the weights that it held. A tensor larger than `max_shard_bytes` gets a shard to itself.
void write_weight_folder(const std::filesystem::path& folder, const std::vector<TensorInfo>& tensors,
                         const FetchTensor& fetch, int64_t max_shard_bytes = 5'000'000'000);

}  // namespace fullbore
