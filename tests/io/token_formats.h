#pragma once

#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "fullbore/base/text.h"

// The contents of token files. These share no code with the library's readers.
namespace fullbore::testing {

using Ids = std::vector<int64_t>;

inline Ids range(int64_t first, int64_t end) {
  Ids ids(end - first);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

inline std::string encode(const Ids& ids, int width, bool big_endian = false) {
  std::string bytes;
  for (const int64_t id : ids) {
    for (int i = 0; i < width; ++i) bytes += static_cast<char>(id >> 8 * (big_endian ? width - 1 - i : i));
  }
  return bytes;
}

inline std::string npy(const std::string& type, const std::string& shape, const std::string& data,
                       int version = 1, const std::string& fortran = "False") {
  const std::string header =
      cat("{'descr': '", type, "', 'fortran_order': ", fortran, ", 'shape': (", shape, "), } \n");
  return "\x93NUMPY" + encode({version}, 2) + encode({std::ssize(header)}, version == 1 ? 2 : 4) + header +
         data;
}

inline std::string llmc(const Ids& ids, int width) {
  Ids header{width == 2 ? 20240520 : 20240801, width == 2 ? 1 : 7, std::ssize(ids)};
  header.resize(256);
  return encode(header, 4) + encode(ids, width);
}

// `entries` has each document's first sequence, and then the count of sequences.
inline std::string megatron_index(int type, int width, const Ids& lengths, const Ids& entries) {
  Ids offsets(lengths.size());
  for (size_t i = 1; i < lengths.size(); ++i) offsets[i] = offsets[i - 1] + width * lengths[i - 1];
  return std::string("MMIDIDX\0\0", 9) + encode({1}, 8) + encode({type}, 1) +
         encode({std::ssize(lengths), std::ssize(entries)}, 8) + encode(lengths, 4) + encode(offsets, 8) +
         encode(entries, 8);
}

}  // namespace fullbore::testing
