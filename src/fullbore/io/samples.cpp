#include "fullbore/io/samples.h"

#include <ATen/ops/full.h>

#include <algorithm>
#include <numeric>

#include "fullbore/base/error.h"
#include "fullbore/io/fingerprint.h"
#include "fullbore/io/permutation.h"
#include "fullbore/kernels/kernels.h"

namespace fullbore {
namespace {

constexpr int64_t kMaxTokensCheckedAtOnce = int64_t{1} << 28;

bool is_blend(const std::vector<DataSource>& sources, const SampleOptions& options) {
  const auto weighted =
      std::ranges::count_if(sources, [](const DataSource& one) { return one.weight.has_value(); });
  FULLBORE_REQUIRE(weighted == 0 || weighted == std::ssize(sources),
                   "Give a weight to every entry of --data, or to none.");
  return weighted > 0 && !options.once;
}

Rows open_rows(const std::vector<std::filesystem::path>& files, const SampleOptions& options) {
  TokenStream stream(files, options.vocabulary, options.token_bytes);
  const bool instructions = std::ranges::any_of(stream.files(), &TokenFile::has_instructions);
  const Packing packing = options.packing.value_or(instructions ? Packing::Whole : Packing::Stream);
  return {std::move(stream), packing, options.seq_len, /*keep_rest=*/options.once};
}

std::vector<Rows> open_streams(const std::vector<DataSource>& sources, const SampleOptions& options) {
  std::vector<Rows> streams;
  if (is_blend(sources, options)) {
    streams.reserve(sources.size());
    for (const DataSource& source : sources) streams.push_back(open_rows(source.files, options));
  } else {
    std::vector<std::filesystem::path> files;
    for (const DataSource& source : sources)
      files.insert(files.end(), source.files.begin(), source.files.end());
    streams.push_back(open_rows(files, options));
  }
  return streams;
}

std::vector<double> weights_of(const std::vector<DataSource>& sources, const SampleOptions& options) {
  if (!is_blend(sources, options)) return {1};
  std::vector<double> weights(sources.size());
  std::ranges::transform(sources, weights.begin(), [](const DataSource& source) { return *source.weight; });
  return weights;
}

std::span<int64_t> part_of(const at::Tensor& tensor, int64_t first, int64_t count) {
  return {tensor.data_ptr<int64_t>() + first, static_cast<size_t>(count)};
}

// `place` counts through all rows.
void put_excerpt(const TokenStream& stream, const Excerpt& excerpt, const Sequences& batch, int64_t place) {
  std::vector<int64_t> ids(excerpt.targets + 1);
  stream.read(excerpt.first, ids);
  std::copy_n(ids.begin(), excerpt.inputs, part_of(batch.inputs, place, excerpt.inputs).begin());

  const std::span<int64_t> targets = part_of(batch.targets, place, excerpt.targets);
  std::copy(ids.begin() + 1, ids.end(), targets.begin());
  for (const int64_t offset : stream.masked(excerpt.first + 1, excerpt.targets))
    targets[offset] = kernels::kIgnoredTarget;

  if (!batch.positions.defined()) return;
  const std::span<int64_t> positions = part_of(batch.positions, place, excerpt.inputs);
  std::iota(positions.begin(), positions.end(), 0);
}

}  // namespace

Samples::Samples(const std::vector<DataSource>& sources, const SampleOptions& options)
    : options_(options), streams_(open_streams(sources, options)), blend_(weights_of(sources, options)) {
  if (tokens() > kMaxTokensCheckedAtOnce) return;
  for (const Rows& rows : streams_) {
    for (const TokenFile& file : rows.stream().files()) file.check();
  }
}

int64_t Samples::size() const {
  int64_t samples = 0;
  for (const Rows& rows : streams_) samples += rows.size();
  return samples;
}

int64_t Samples::tokens() const {
  int64_t tokens = 0;
  for (const Rows& rows : streams_) tokens += rows.stream().size();
  return tokens;
}

std::vector<std::string> Samples::warnings() const {
  std::vector<std::string> all;
  for (const Rows& rows : streams_) all.insert(all.end(), rows.warnings().begin(), rows.warnings().end());
  return all;
}

Sequences Samples::sequences(int64_t first, int64_t count) const {
  const auto filled = [&](int64_t value) { return at::full({count, options_.seq_len}, value, at::kLong); };
  Sequences batch{filled(0), filled(kernels::kIgnoredTarget),
                  keeps_documents_apart() ? filled(0) : at::Tensor()};
  for (int64_t row = 0; row < count; ++row) {
    const Sample sample = sample_at(first + row);
    int64_t place = row * options_.seq_len;
    for (const Excerpt& excerpt : sample.excerpts) {
      put_excerpt(sample.stream, excerpt, batch, place);
      place += excerpt.inputs;
    }
  }
  return batch;
}

int64_t Samples::count_targets(int64_t first, int64_t count) const {
  int64_t targets = 0;
  for (int64_t position = first; position < first + count; ++position) {
    const Sample sample = sample_at(position);
    for (const Excerpt& excerpt : sample.excerpts) {
      targets += excerpt.targets - std::ssize(sample.stream.masked(excerpt.first + 1, excerpt.targets));
    }
  }
  return targets;
}

std::string Samples::fingerprint() const { return fingerprint_of(streams_, blend_); }

Samples::Sample Samples::sample_at(int64_t position) const {
  FULLBORE_ASSERT(position >= 0, "Reading the sample at position ", position);
  const auto [source, index] = blend_.at(position);
  const Rows& rows = streams_[source];
  if (options_.once) return {rows.stream(), index < rows.size() ? rows.at(index) : std::vector<Excerpt>()};

  // Streams of equal size, such as translations of one text, must not go through their rows in step.
  const RandomKey of_run = RandomKey(options_.seed).with("samples");
  const RandomKey of_pass =
      (source == 0 ? of_run : of_run.with("source").with(source)).with(index / rows.size());
  const int64_t row = index % rows.size();
  return {rows.stream(), rows.at(options_.shuffle ? permute(row, rows.size(), of_pass) : row)};
}

bool Samples::keeps_documents_apart() const {
  return std::ranges::any_of(streams_, [](const Rows& rows) { return rows.packing() != Packing::Stream; });
}

}  // namespace fullbore
