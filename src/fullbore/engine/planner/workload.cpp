#include "fullbore/engine/planner/workload.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "fullbore/base/arithmetic.h"
#include "fullbore/nn/head.h"

namespace fullbore::planner {
namespace {

// What the twin of attention holds for each pair of tokens, in tensors of fp32 and in the hash of its
// dropout.
constexpr double kBytesOfAScore = 4 * sizeof(float);
constexpr double kBytesOfADraw = 3 * sizeof(int64_t);

constexpr std::array kLoadFigures{&Load::blocks,  &Load::matrices,       &Load::tensor_sums, &Load::mixtures,
                                  &Load::weights, &Load::expert_weights, &Load::tables,      &Load::input,
                                  &Load::saved,   &Load::deferred,       &Load::passing};

// On a GPU, the twin stands in where flash attention cannot. See kernels/cuda/flash.cpp.
double bytes_of_scores(const DecoderConfig& config, const Setup& setup) {
  const bool drops = config.dropouts.attention.value_or(0) > 0;
  const bool suits_flash = setup.options.dtype != at::kFloat && !drops && config.head_size % 8 == 0;
  if (setup.options.device.is_cpu() || suits_flash) return 0;
  const auto rows = static_cast<double>(setup.micro_batch_size * config.heads) / setup.options.layout.tp;
  return rows * std::pow(setup.seq_len, 2) * (kBytesOfAScore + (drops ? kBytesOfADraw : 0));
}

// Each matrix of a decoder has one side on the residual stream, and an *inner* side. F saves the block's
// input, that input's norm, and a tensor for each inner side. W needs as many: the inputs and the gradients
// of the outputs.
class Surveyor {
 public:
  Surveyor(const DecoderConfig& config, const Setup& setup)
      : config_(config),
        layout_(setup.options.layout),
        typical_(setup.typical()),
        tokens_(static_cast<double>(typical_.targets.numel())),
        value_bytes_(setup.value_bytes()),
        stream_(tokens_ * static_cast<double>(config.hidden) * value_bytes_),
        own_stream_(layout_.sp ? stream_ / layout_.tp : stream_),
        scores_(bytes_of_scores(config, setup)) {}

  double stream() const { return stream_; }
  double dispatched() const { return stream_ * static_cast<double>(config_.experts.chosen); }

  Load embedding(const nn::Block& block) const {
    Load load = parameters_of(block).load;
    load.tensor_sums = 0.5;
    load.deferred = own_stream_;
    return load;
  }

  Load layer(const nn::Block& block) const {
    auto [load, inner, normed] = parameters_of(block);
    load.tensor_sums = 1;
    load.input = own_stream_;
    load.saved = load.deferred = 2 * own_stream_ + tokens_ * inner * value_bytes_;
    load.saved += tokens_ * normed * value_bytes_;
    load.passing = 2 * stream_ + tokens_ * inner * value_bytes_ + scores_;
    if (load.expert_weights == 0) return load;
    // Each token also goes to its experts, and their answers come back.
    const double own_rows = dispatched() * own_stream_ / stream_;
    load.mixtures = 1;
    load.saved += own_rows + dispatched();
    load.deferred += 2 * own_rows - own_stream_;
    load.passing += dispatched() * (layout_.ep > 1 ? 3 : 1);
    return load;
  }

  Load head(const nn::Block& block) const {
    auto [load, classes, normed] = parameters_of(block);
    const double logits = classes * sizeof(float);
    const double narrow_gradient = value_bytes_ < sizeof(float) ? classes * value_bytes_ : 0;
    load.tensor_sums = 0.5;
    load.input = own_stream_;
    load.saved = 2 * own_stream_;
    if (block.can_defer(typical_)) {
      load.saved += tokens_ * logits;
      load.deferred = own_stream_ + tokens_ * classes * value_bytes_;
      load.passing = 2 * stream_ + tokens_ * narrow_gradient;
    } else {
      const double chunk =
          std::max<double>(nn::Head::kLeastChunk, static_cast<double>(config_.logits_limit) / logits);
      load.passing = 2 * stream_ + std::min(tokens_, chunk) * (logits + narrow_gradient);
    }
    return load;
  }

 private:
  struct Survey {
    Load load;
    double inner = 0;   // Values a token.
    double normed = 0;  // Those of them that a norm of their own saves too.
  };

  Survey parameters_of(const nn::Block& block) const {
    const auto [forward, input, weight] = block.cost(typical_);
    Survey survey{
        .load = {.blocks = 1, .flop = {forward / layout_.tp, input / layout_.tp, weight / layout_.tp}}};
    const auto experts = static_cast<double>(std::max<int64_t>(1, config_.experts.count));
    const double held = static_cast<double>(ceil_div(config_.experts.count, layout_.ep)) / experts;
    const double chosen = static_cast<double>(config_.experts.chosen) / experts;
    for (const Parameter* table : block.uses().tables)
      survey.load.tables += static_cast<double>(table->numel());
    for (const Parameter* parameter : block.uses().dense) {
      const auto elements = static_cast<double>(parameter->numel());
      const bool is_expert = parameter->spec().division.expert_rank >= 0;
      (is_expert ? survey.load.expert_weights : survey.load.weights) +=
          is_expert ? held * elements : elements;
      if (parameter->shape().size() < 2) continue;
      const double width = elements / static_cast<double>(config_.hidden);
      survey.load.matrices += is_expert ? held : 1;
      survey.inner += is_expert ? chosen * width : width;
      const std::string& name = parameter->spec().name;
      if (config_.norms_query_and_key && (name.ends_with("q_proj.weight") || name.ends_with("k_proj.weight")))
        survey.normed += width;
    }
    return survey;
  }

  const DecoderConfig& config_;
  Layout layout_;
  nn::Microbatch typical_;
  double tokens_;
  double value_bytes_;
  double stream_;
  double own_stream_;
  double scores_;
};

void add_holding(Holding& holding, double elements, int owners, int shard_group, const Sharding& sharding) {
  const double state = sharding.zero == 0 ? elements : elements / owners;
  holding.whole += elements;
  holding.shard += elements / owners;
  holding.state += state;
  holding.gradient += sharding.zero == 1 && !sharding.each_microbatch ? elements : state;
  holding.working += elements / shard_group;
  holding.gathered += shard_group > 1 ? elements : 0;
}

}  // namespace

nn::Microbatch Setup::typical() const {
  return {.targets = at::empty({}, at::kLong).expand({micro_batch_size, seq_len})};
}

double Setup::state_bytes() const {
  const bool shares = options.adamw.master == Master::Shared && options.dtype == at::kBFloat16;
  const double master = options.dtype == at::kFloat ? 0 : shares ? 2 : 4;
  const double scale = options.adamw.moments == at::kByte ? double{sizeof(float)} / kernels::kTile : 0;
  return master + 2 * (static_cast<double>(at::elementSize(options.adamw.moments)) + scale);
}

Load& Load::operator+=(const Load& other) {
  for (const auto figure : kLoadFigures) this->*figure += other.*figure;
  flop = {flop.forward + other.flop.forward, flop.input + other.flop.input, flop.weight + other.flop.weight};
  return *this;
}

Load Load::over(int ranks) const {
  Load share{.flop = {flop.forward / ranks, flop.input / ranks, flop.weight / ranks}};
  for (const auto figure : kLoadFigures) share.*figure = this->*figure / ranks;
  return share;
}

Workload workload_of(const nn::Model& model, const DecoderConfig& config, const Setup& setup) {
  const Surveyor surveyor(config, setup);
  Workload workload{
      .tokens = static_cast<double>(setup.micro_batch_size) * static_cast<double>(setup.seq_len),
      .hidden = static_cast<double>(config.hidden),
      .stream = surveyor.stream(),
      .dispatched = surveyor.dispatched(),
      .tied =
          config.tied_embeddings ? static_cast<double>(model.front()->uses().tables.front()->numel()) : 0};
  for (const auto& block : model) {
    workload.total += workload.blocks.emplace_back(block == model.front()  ? surveyor.embedding(*block)
                                                   : block == model.back() ? surveyor.head(*block)
                                                                           : surveyor.layer(*block));
  }
  workload.total.tables -= workload.tied;
  return workload;
}

Holding holding_of(const Load& load, const EngineOptions& options) {
  const Layout& layout = options.layout;
  const int group = options.sharding.zero == 3 ? options.sharding.shard_group : 1;
  Holding holding;
  add_holding(holding, load.weights + load.tables, layout.dp, group, options.sharding);
  add_holding(holding, load.expert_weights, layout.dp / layout.ep, group / std::gcd(group, layout.ep),
              options.sharding);
  return holding;
}

}  // namespace fullbore::planner
