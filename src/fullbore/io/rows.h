#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fullbore/io/token_stream.h"

namespace fullbore {

// How a stream is laid out in rows of S inputs. Fingerprints hold these numbers.
enum class Packing : uint8_t {
  Stream = 0,     // Row n is tokens n S to n S + S inclusive, and documents mean nothing.
  Documents = 1,  // The same rows, in which a token sees only its own document.
  Whole = 2,      // As that, but only a document too long for a row is cut. Rows end in padding.
};

// Tokens that follow each other in a stream and in a row, and see each other there. The target of an input is
// the token after it, and the last input may have none.
struct Excerpt {
  int64_t first;
  int64_t inputs;
  int64_t targets;
};

// The rows of one stream, in the order of its files.
class Rows {
 public:
  // Without `keep_rest`, the tokens after the stream's last full cut are in no row.
  Rows(TokenStream stream, Packing packing, int64_t seq_len, bool keep_rest);

  const TokenStream& stream() const { return stream_; }
  Packing packing() const { return packing_; }
  int64_t size() const { return size_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  std::vector<Excerpt> at(int64_t row) const;

 private:
  Excerpt cut(int64_t row) const;
  std::vector<Excerpt> split_at_borders(const Excerpt& row) const;

  void count_whole_rows();
  std::vector<int64_t> borders_of_window(int64_t window) const;
  std::vector<std::vector<Excerpt>> pack_window(int64_t window, const std::vector<int64_t>& borders) const;

  std::string name() const;
  void warn_of_files_without_documents();

  TokenStream stream_;
  Packing packing_;
  int64_t seq_len_;
  int64_t size_ = 0;
  std::vector<int64_t> rows_before_window_;
  std::vector<std::string> warnings_;
};

}  // namespace fullbore
