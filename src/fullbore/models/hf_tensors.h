#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fullbore/models/hf_config.h"
#include "fullbore/params/parameter.h"

namespace fullbore {

// A tensor of a Hugging Face file: parameters of equal shape, joined along their rows and perhaps transposed.
struct HfTensor {
  std::string name;
  std::vector<const Parameter*> parts;
  bool transposed = false;

  std::vector<int64_t> shape() const;
  std::vector<at::Tensor> fetch_parts(const ParameterValues& values) const;
  at::Tensor join(const std::vector<at::Tensor>& values) const;
  at::Tensor part(const at::Tensor& whole, size_t index) const;
};

// The tensors in which a family stores the parameters of make_decoder().
std::vector<HfTensor> hf_tensors(const std::vector<Parameter*>& parameters, Naming naming);

// The name without "model." or "transformer.", which a file may leave out, and with Mixtral's words
// for experts as the other families', since files mix the two.
std::string bare_name(std::string name);

// Where an expert's matrix is in a file that *fuses* a layer's experts: it is one of the equal runs of rows
// of tensor[expert].
struct FusedPlace {
  std::string tensor;
  int64_t expert;
  int64_t part;
  int64_t parts;
};

// By bare names. None for any other tensor of the model.
std::optional<FusedPlace> fused_place(const std::string& name);

// Whether a file's tensor is a buffer that older versions of transformers saved: a mask, or rotary
// frequencies.
bool is_stale_buffer(const std::string& name);

}  // namespace fullbore
