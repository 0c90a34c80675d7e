#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "fullbore/base/json.h"
#include "fullbore/models/decoder.h"

namespace fullbore {

// Which names and layout a family gives its tensors in a file.
enum class Naming : uint8_t { Llama, Gpt2, Mixtral };

// A Hugging Face config.json, and the decoder that it describes.
class HfConfig {
 public:
  // Refuses by name a model type or option that the decoder does not implement.
  HfConfig(Json json, const std::string& source);

  const DecoderConfig& decoder() const { return decoder_; }
  Naming naming() const { return naming_; }

  void untie_embeddings() { decoder_.tied_embeddings = false; }

  // With every key of the original, and in the spellings of both transformers 4 and 5.
  Json exported(at::ScalarType dtype) const;

 private:
  Json json_;
  DecoderConfig decoder_;
  Naming naming_;
  std::string architecture_;
};

}  // namespace fullbore
