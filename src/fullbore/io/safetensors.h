#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fullbore/base/files.h"

namespace fullbore {

struct TensorInfo {
  std::string name;
  at::ScalarType type;
  std::vector<int64_t> shape;

  int64_t bytes() const;
  bool operator==(const TensorInfo&) const = default;
};

// Of a contiguous tensor on the host.
std::span<std::byte> bytes_of(const at::Tensor& tensor);

// A part of a tensor's first dimension. It may reach past the end.
struct RowRange {
  int64_t first;
  int64_t count;
};

// Gives the tensor that is described, on any device and with any strides.
using FetchTensor = std::function<at::Tensor(const TensorInfo&)>;

// One safetensors file. Opening it reads and checks the header alone; whatever is wrong there is a UserError.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::map<std::string, TensorInfo>& tensors() const { return tensors_; }

  // Places in the file: where the header ends, and where a tensor starts.
  int64_t data_start() const { return data_start_; }
  int64_t offset_of(const std::string& name) const { return offsets_.at(name); }

  // A new CPU tensor. Any thread may call it.
  at::Tensor read(const std::string& name, std::optional<RowRange> rows = {}) const;

 private:
  InputFile file_;
  int64_t data_start_ = 0;
  std::map<std::string, TensorInfo> tensors_;
  std::map<std::string, int64_t> offsets_;  // From the start of the file.
};

// Calls `fetch` once a tensor, in the order given, and holds one tensor at a time. The file appears when it
// is whole.
void write_safetensors(const std::filesystem::path& path, std::span<const TensorInfo> tensors,
                       const FetchTensor& fetch);

}  // namespace fullbore
