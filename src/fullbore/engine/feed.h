#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fullbore/checkpoint/hf_folder.h"
#include "fullbore/engine/engine.h"
#include "fullbore/io/samples.h"

namespace fullbore {

// In sequences.
struct BatchShape {
  int64_t batch;  // Over all replicas.
  int64_t microbatch;
};

// Deals samples out to the replicas, a batch at a time. Microbatch j of a batch goes to replica j mod dp.
class Feed {
 public:
  // No target counts from the position `end` on.
  Feed(Samples samples, BatchShape shape, int64_t end = INT64_MAX)
      : samples_(std::move(samples)), shape_(shape), end_(end) {}

  const Samples& samples() const { return samples_; }
  int64_t batch_size() const { return shape_.batch; }
  int64_t end() const { return end_; }

  nn::Microbatch typical() const { return microbatch(0, 0); }
  // This replica's part of the batch that starts at the position. Its step and rate are the caller's to set.
  Batch batch(int64_t position, const Mesh& mesh) const;

 private:
  nn::Microbatch microbatch(int64_t position, int64_t first_sample) const;
  int64_t counting(int64_t position, int64_t count) const;

  Samples samples_;
  BatchShape shape_;
  int64_t end_;
};

// Takes each sample once and in order, up to `most` of them.
Feed feed_once(const std::vector<DataSource>& sources, SampleOptions options, BatchShape shape, int64_t most);

// About a model, its data, and how they go together.
std::vector<std::string> warnings_of(const HfFolder& model, const Samples& samples,
                                     const SampleOptions& options);

struct Evaluation {
  int64_t samples = 0;
  int64_t tokens = 0;  // The targets that counted.
  double loss_sum = 0;

  double loss() const { return loss_sum / static_cast<double>(tokens); }
};

// Goes through a feed that ends, and passes on the totals after each batch. A request to stop cuts it short,
// with no result. `step` is for messages.
std::optional<Evaluation> evaluate(Engine& engine, const Feed& feed, int64_t step,
                                   const std::function<void(const Evaluation&)>& on_batch = nullptr);

}  // namespace fullbore
