#include "fullbore/io/rows.h"

#include <algorithm>
#include <utility>

#include "fullbore/base/arithmetic.h"
#include "fullbore/base/error.h"

// Whole documents are packed a *window* at a time: those that start within a fixed stretch of the stream each
// go into the first of the window's rows that has room. Only the count of rows is kept, and a window is
// packed again when one of its rows is wanted.
namespace fullbore {
namespace {

// In rows' lengths. A window's last row is half empty on average.
constexpr int64_t kWindowRows = 64;

}  // namespace

Rows::Rows(TokenStream stream, Packing packing, int64_t seq_len, bool keep_rest)
    : stream_(std::move(stream)), packing_(packing), seq_len_(seq_len) {
  FULLBORE_REQUIRE(seq_len > 0, "--seq-len must be positive, not ", seq_len, ".");
  if (packing != Packing::Stream) warn_of_files_without_documents();
  if (packing == Packing::Whole) {
    count_whole_rows();
  } else {
    const int64_t targets = stream_.size() - 1;
    size_ = keep_rest ? ceil_div(targets, seq_len) : targets / seq_len;
  }
  const bool pads = keep_rest || packing == Packing::Whole;
  FULLBORE_REQUIRE(
      size_ > 0, "Too little data: ", name(), stream_.files().size() > 1 ? " have " : " has ", stream_.size(),
      " tokens, and one sample takes ",
      pads ? "two of one document. Add data." : cat(seq_len, " and one more. Add data, or lower --seq-len."));
}

std::vector<Excerpt> Rows::at(int64_t row) const {
  FULLBORE_ASSERT(row >= 0 && row < size_, "Reading row ", row, " of ", size_);
  if (packing_ == Packing::Stream) return {cut(row)};
  if (packing_ == Packing::Documents) return split_at_borders(cut(row));
  const auto window = std::ranges::upper_bound(rows_before_window_, row) - rows_before_window_.begin() - 1;
  return pack_window(window, borders_of_window(window)).at(row - rows_before_window_[window]);
}

Excerpt Rows::cut(int64_t row) const {
  const int64_t first = row * seq_len_;
  const int64_t inputs = std::min(seq_len_, stream_.size() - 1 - first);
  return {first, inputs, inputs};
}

std::vector<Excerpt> Rows::split_at_borders(const Excerpt& row) const {
  const std::vector<int64_t> borders = stream_.borders(row.first, row.inputs);
  const int64_t end = row.first + row.inputs;
  std::vector<Excerpt> excerpts(borders.size() - 1);
  for (size_t i = 0; i < excerpts.size(); ++i) {
    const int64_t first = std::max(borders[i], row.first);
    excerpts[i] = {first, std::min(borders[i + 1], end) - first, std::min(borders[i + 1] - 1, end) - first};
  }
  return excerpts;
}

void Rows::count_whole_rows() {
  int64_t documents = 0;
  int64_t split = 0;
  int64_t longest = 0;
  rows_before_window_.resize(ceil_div(stream_.size(), kWindowRows * seq_len_));
  for (int64_t window = 0; window < std::ssize(rows_before_window_); ++window) {
    const std::vector<int64_t> borders = borders_of_window(window);
    rows_before_window_[window] = size_;
    size_ += std::ssize(pack_window(window, borders));
    for (size_t i = 0; i + 1 < borders.size(); ++i) {
      if (borders[i] < window * kWindowRows * seq_len_) continue;  // An earlier window has counted it.
      const int64_t inputs = borders[i + 1] - borders[i] - 1;
      ++documents;
      split += inputs > seq_len_ ? 1 : 0;
      longest = std::max(longest, inputs);
    }
  }
  if (split == 0) return;
  warnings_.push_back(cat(split, " of the ", documents, " documents in ", name(), split > 1 ? " do" : " does",
                          " not fit --seq-len ", seq_len_, "; the longest needs ", longest,
                          ". Such a document is cut into parts that do not see each other."));
}

std::vector<int64_t> Rows::borders_of_window(int64_t window) const {
  const int64_t first = window * kWindowRows * seq_len_;
  return stream_.borders(first, std::min(kWindowRows * seq_len_, stream_.size() - first));
}

// A document's last token is only a target, and takes no room. Each part of a long document goes to the
// window in which it starts.
std::vector<std::vector<Excerpt>> Rows::pack_window(int64_t window,
                                                    const std::vector<int64_t>& borders) const {
  const int64_t window_start = window * kWindowRows * seq_len_;
  const int64_t window_end = window_start + kWindowRows * seq_len_;
  std::vector<std::vector<Excerpt>> rows;
  std::vector<int64_t> room;
  for (size_t i = 0; i + 1 < borders.size(); ++i) {
    const int64_t last = borders[i + 1] - 1;
    const int64_t passed = round_up(std::max<int64_t>(window_start - borders[i], 0), seq_len_);
    for (int64_t first = borders[i] + passed; first < std::min(last, window_end); first += seq_len_) {
      const int64_t inputs = std::min(seq_len_, last - first);
      const auto row =
          std::ranges::find_if(room, [&](int64_t left) { return left >= inputs; }) - room.begin();
      if (row == std::ssize(rows)) {
        rows.emplace_back();
        room.push_back(seq_len_);
      }
      rows[row].push_back({first, inputs, inputs});
      room[row] -= inputs;
    }
  }
  return rows;
}

std::string Rows::name() const {
  return stream_.files().front().path().string() + (stream_.files().size() > 1 ? " and the other files" : "");
}

void Rows::warn_of_files_without_documents() {
  const auto file = std::ranges::find(stream_.files(), false, &TokenFile::has_documents);
  if (file == stream_.files().end()) return;
  warnings_.push_back(
      cat(file->path().string(), " has no index of its documents, so it counts as one document."));
}

}  // namespace fullbore
