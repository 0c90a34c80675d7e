#include "fullbore/engine/feed.h"

#include <algorithm>
#include <iterator>

#include "fullbore/kernels/kernels.h"

namespace fullbore {

int64_t Feed::counting(int64_t position, int64_t count) const {
  return std::clamp<int64_t>(end_ - position, 0, count);
}

nn::Microbatch Feed::microbatch(int64_t position, int64_t first_sample) const {
  const int64_t first = position + first_sample;
  const Sequences rows = samples_.sequences(first, shape_.microbatch);
  rows.targets.slice(0, counting(first, shape_.microbatch)).fill_(kernels::kIgnoredTarget);
  return {.inputs = {rows.inputs},
          .targets = rows.targets,
          .first_sample = first_sample,
          .positions = rows.positions};
}

Batch Feed::batch(int64_t position, const Mesh& mesh) const {
  Batch batch{.tokens = samples_.count_targets(position, counting(position, shape_.batch))};
  for (int64_t index = mesh.replica(); index < shape_.batch / shape_.microbatch; index += mesh.layout.dp)
    batch.microbatches.push_back(microbatch(position, index * shape_.microbatch));
  return batch;
}

Feed feed_once(const std::vector<DataSource>& sources, SampleOptions options, BatchShape shape,
               int64_t most) {
  options.once = true;
  Samples samples(sources, options);
  const int64_t end = std::min(samples.size(), most);
  FULLBORE_REQUIRE(samples.count_targets(0, end) > 0, "There is no target to take a loss on in ",
                   sources.front().files.front().string(), ".");
  return {std::move(samples), shape, end};
}

std::vector<std::string> warnings_of(const HfFolder& model, const Samples& samples,
                                     const SampleOptions& options) {
  std::vector<std::string> warnings = model.warnings();
  std::ranges::copy(samples.warnings(), std::back_inserter(warnings));
  if (const int64_t context = model.config().decoder().context; options.seq_len > context)
    warnings.push_back(cat("--seq-len ", options.seq_len, " is past the model's context of ", context, "."));
  return warnings;
}

std::optional<Evaluation> evaluate(Engine& engine, const Feed& feed, int64_t step,
                                   const std::function<void(const Evaluation&)>& on_batch) {
  Evaluation total;
  while (total.samples < feed.end()) {
    if (engine.is_stopping()) return std::nullopt;
    Batch batch = feed.batch(total.samples, engine.mesh());
    batch.step = step;
    total.loss_sum += engine.evaluate(batch);
    total.tokens += batch.tokens;
    total.samples = std::min(total.samples + feed.batch_size(), feed.end());
    if (on_batch) on_batch(total);
  }
  return total;
}

}  // namespace fullbore
