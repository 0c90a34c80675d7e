#pragma once

#include <ATen/ATen.h>

#include "fullbore/io/samples.h"
#include "io/token_formats.h"
#include "support/files.h"

namespace fullbore::testing {

inline Ids ids_of(const TokenFile& file) {
  Ids ids(file.size());
  file.read(0, ids);
  return ids;
}

inline Ids ids_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.contiguous();
  return {dense.data_ptr<int64_t>(), dense.data_ptr<int64_t>() + dense.numel()};
}

// Writes the formats that are several files. Each gives the file that holds the tokens.
class TokenFolder : public TempFolder {
 public:
  std::filesystem::path megatron(const std::string& name, const Ids& ids, const Ids& lengths,
                                 const Ids& entries) const {
    put(name + ".idx", megatron_index(8, 2, lengths, entries));
    return put(name + ".bin", encode(ids, 2));
  }

  std::filesystem::path datatrove(const std::string& name, const Ids& ids, const Ids& ends,
                                  const Ids& mask = {}, bool instructions = false) const {
    put(name + ".ds.metadata",
        cat("gpt2|2\n", ids.size(), "\n1 kT", instructions ? "\nfullbore: instructions" : ""));
    put(name + ".ds.index", encode(ends, 8));
    if (!mask.empty()) put(name + ".ds.loss", encode(mask, 1));
    return put(name + ".ds", encode(ids, 2));
  }
};

}  // namespace fullbore::testing
