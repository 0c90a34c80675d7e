#pragma once

#include <memory>
#include <optional>

#include "fullbore/base/files.h"
#include "fullbore/io/document_index.h"
#include "fullbore/io/integers.h"

namespace fullbore {

// What a token file's header, or the files beside it, say about it.
struct TokenLayout {
  IntegerArray ids;
  std::unique_ptr<const DocumentIndex> documents;  // Without one, the file is one document.
  std::optional<MappedFile> mask;                  // A byte a token, which is zero if it is not to be learnt.
  bool instructions = false;                       // The documents are examples for instruction tuning.
};

}  // namespace fullbore
