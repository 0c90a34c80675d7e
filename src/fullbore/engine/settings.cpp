#include "fullbore/engine/settings.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "fullbore/base/arithmetic.h"
#include "fullbore/base/error.h"
#include "fullbore/base/files.h"
#include "fullbore/checkpoint/folders.h"
#include "fullbore/schedule/csv.h"

namespace fullbore {
namespace {

constexpr int64_t kMostRanks = 1 << 20;
constexpr int64_t kMostMicrobatches = 1 << 14;

}  // namespace

std::string flag_name(const std::string& key) {
  std::string name = "--" + key;
  std::ranges::replace(name, '_', '-');
  return name;
}

Choices<bool Offload::*> offload_names() {
  return {{"grads", &Offload::gradients},
          {"optimizer", &Offload::optimizer},
          {"activations", &Offload::activations},
          {"deferred", &Offload::deferred}};
}

Choices<at::ScalarType> dtype_names() {
  return {{"fp32", at::kFloat}, {"bf16", at::kBFloat16}, {"fp16", at::kHalf}};
}

Settings::Settings(Json given) : given_(std::move(given), flag_name) {}

template <class Value>
Value Settings::settle(const std::string& key, std::optional<Value> given, Value otherwise) {
  Value value = std::move(given).value_or(std::move(otherwise));
  resolved_[key] = value;
  return value;
}

template <class Value>
Value Settings::settle_choice(const std::string& key, const Choices<Value>& choices, Value otherwise) {
  const Value value = given_.choice(key, choices).value_or(otherwise);
  resolved_[key] = name_of(value, choices);
  return value;
}

int64_t Settings::integer(const std::string& key, int64_t least, int64_t otherwise, int64_t most) {
  return settle(key, given_.integer(key, least, most), otherwise);
}

double Settings::number(const std::string& key, double otherwise) {
  return settle(key, given_.number(key), otherwise);
}

bool Settings::flag(const std::string& key, bool otherwise) {
  return settle(key, given_.flag(key), otherwise);
}

std::filesystem::path Settings::model() {
  return settle<std::string>("model", given_.required("model", given_.text("model")), {});
}

std::filesystem::path Settings::out() {
  return settle<std::string>("out", given_.required("out", given_.text("out")), {});
}

std::vector<DataSource> Settings::data() {
  std::vector<DataSource> sources = read_data_sources(given_, "data");
  FULLBORE_REQUIRE(!sources.empty(), "--data is missing.");
  resolved_["data"] = given_.json()["data"];
  return sources;
}

at::Device Settings::device() {
  try {
    return at::Device(settle<std::string>("device", given_.text("device"), "cpu"));
  } catch (const c10::Error&) {
    given_.refuse("device", "torch knows no such device");
  }
}

Processor Settings::processor() {
  return {device(), static_cast<int>(integer("threads", 1, at::get_num_threads(), 4096))};
}

at::ScalarType Settings::dtype() {
  return settle_choice("dtype", dtype_names(), device().is_cpu() ? at::kFloat : at::kBFloat16);
}

Layout Settings::layout() {
  const auto ranks = [&](const char* key) { return static_cast<int>(integer(key, 1, 1, kMostRanks)); };
  const Layout layout{
      .pp = ranks("pp"), .dp = ranks("dp"), .tp = ranks("tp"), .sp = flag("sp", false), .ep = ranks("ep")};
  if (layout.sp && layout.tp == 1)
    given_.refuse("sp", "it shares the tokens among tensor ranks, and --tp is 1");
  if (layout.dp % layout.ep != 0) given_.refuse("ep", cat("it must divide --dp, which is ", layout.dp));
  return layout;
}

uint64_t Settings::seed() { return integer("seed", 0, 0, INT64_MAX); }

int64_t Settings::batch_size() {
  const int64_t dp = layout().dp;
  const int64_t multiple = dp * given_.integer("micro_batch_size", 1).value_or(1);
  const int64_t size = integer("batch_size", 1, round_up(8, multiple));
  if (size % multiple != 0)
    given_.refuse("batch_size",
                  cat("it must be a multiple of --dp times --micro-batch-size, which is ", multiple));
  return size;
}

// It does not depend on pp, so that the default gives the same bits at any depth. No more may it depend on dp
// in a reproducible run.
int64_t Settings::micro_batch_size(int64_t seq_len) {
  constexpr int64_t kLeastMicrobatches = 8;
  const int64_t efficient_tokens = device().is_cpu() ? 256 : 8192;
  const int64_t share = batch_size() / layout().dp;
  int64_t fitting = std::max<int64_t>(1, std::min(efficient_tokens / seq_len, share / kLeastMicrobatches));
  while (share % fitting != 0) --fitting;
  if (flag("reproducible", false)) fitting = 1;

  const int64_t size = integer("micro_batch_size", 1, fitting);
  if (share / size > kMostMicrobatches)
    given_.refuse("batch_size", cat("that makes more than ", kMostMicrobatches, " microbatches"));
  return size;
}

DecoderConfig Settings::decoder(DecoderConfig model) {
  resolved_["dropout"] = given_.json().value("dropout", Json());
  if (const std::optional<double> dropout = given_.fraction("dropout")) {
    for (auto* place : {&model.dropouts.embedding, &model.dropouts.attention, &model.dropouts.residual}) {
      if (*place) *place = dropout;
    }
  }
  if (given_.has("balance_loss") && model.expert_layers() == 0)
    given_.refuse("balance_loss", "the model has no experts");
  model.experts.balance_loss = number("balance_loss", model.experts.balance_loss);
  model.logits_limit = integer("logits_limit", 0, device().is_cpu() ? model.logits_limit : int64_t{1} << 30);
  return model;
}

SampleOptions Settings::sampling(const DecoderConfig& model) {
  const Choices<std::optional<Packing>> packings{{"auto", std::nullopt},
                                                 {"stream", Packing::Stream},
                                                 {"documents", Packing::Documents},
                                                 {"whole", Packing::Whole}};
  const SampleOptions options{
      .seq_len = integer("seq_len", 1, std::min<int64_t>(model.context, device().is_cpu() ? 256 : 2048)),
      .vocabulary = model.vocabulary,
      .token_bytes = static_cast<int>(integer("token_bytes", 2, 0, 4)),
      .shuffle = flag("shuffle", true),
      .seed = seed(),
      .packing = settle_choice<std::optional<Packing>>("pack", packings, std::nullopt)};
  if (options.token_bytes == 3) given_.refuse("token_bytes", "it must be 2 or 4");
  if (!model.rotary && options.seq_len > model.context) {
    given_.refuse("seq_len", cat("the model has embeddings for only ", model.context, " positions"));
  }
  return options;
}

int64_t Settings::steps(int64_t samples) {
  if (given_.has("epochs") && given_.has("steps"))
    given_.refuse("epochs", "--steps sets the run's length too");
  resolved_["epochs"] = given_.json().value("epochs", Json());
  const double steps = given_.positive("epochs").value_or(1) * static_cast<double>(samples) /
                       static_cast<double>(batch_size());
  if (given_.has("epochs") && steps > INT32_MAX) given_.refuse("epochs", "that makes too many steps");
  return integer("steps", 1, static_cast<int64_t>(std::clamp<double>(steps, 1, INT32_MAX)));
}

LearningRate Settings::learning_rate(int64_t samples, bool pretrained) {
  const Choices<Decay> decays{{"constant", Decay::Constant},
                              {"cosine", Decay::Cosine},
                              {"linear", Decay::Linear},
                              {"wsd", Decay::WarmupStableDecay}};
  const int64_t steps = this->steps(samples);
  return {.peak = number("lr", pretrained ? 5e-5 : 1e-3),
          .decay = settle_choice("lr_schedule", decays, Decay::Cosine),
          .warmup_steps = integer("warmup_steps", 0, steps / 20),
          .steps = steps};
}

ScheduleOptions Settings::schedule(int pp) {
  const Choices<PostValidation> validations{
      {"auto", PostValidation::Auto}, {"on", PostValidation::On}, {"off", PostValidation::Off}};
  ScheduleOptions options{
      .kind = settle<std::string>("schedule", given_.text("schedule"), pp > 1 ? "zb-v" : "1f1b"),
      .chunks = static_cast<int>(integer("chunks", 1, 0, 1024)),
      .memory = given_.positive("schedule_memory"),
      .recompute = flag("recompute", false),
      .post_validation = settle_choice("post_validation", validations, PostValidation::Auto)};
  resolved_["schedule_memory"] = given_.json().value("schedule_memory", Json());
  if (std::filesystem::path(options.kind).has_extension()) {
    if (given_.has("chunks")) given_.refuse("chunks", "a schedule file says itself where its stages are");
    options.program = schedule::read_csv(read_text(options.kind), options.kind);
  }
  return options;
}

Sharding Settings::sharding(int dp) {
  Sharding sharding{.zero = static_cast<int>(integer("zero", 0, 0, 3)),
                    .in_order = flag("reproducible", false)};
  sharding.shard_group = static_cast<int>(integer("shard_group", 1, sharding.zero == 3 ? dp : 1));
  if (given_.has("shard_group") && sharding.zero < 3)
    given_.refuse("shard_group", "only --zero 3 shards the weights");
  if (dp % sharding.shard_group != 0) given_.refuse("shard_group", cat("it must divide --dp, which is ", dp));

  sharding.each_microbatch = settle_choice<bool>("accumulate", {{"shard", true}, {"full", false}},
                                                 sharding.in_order || (sharding.zero >= 2 && dp > 1));
  if (sharding.in_order && !sharding.each_microbatch)
    given_.refuse("accumulate",
                  "--reproducible adds each microbatch's gradient by itself, in the step's order");
  return sharding;
}

Offload Settings::offload() {
  Offload offload;
  given_.each("offload", [&](const Fields& part, const std::string& key) {
    offload.*part.required(key, part.choice(key, offload_names())) = true;
  });
  resolved_["offload"] = given_.json().value("offload", Json::array());

  if (given_.has("offload_dir") && !offload.any())
    given_.refuse("offload_dir", "--offload names nothing to put there");
  if (given_.has("offload_dir") && !device().is_cpu())
    given_.refuse("offload_dir", "a GPU offloads to host memory");
  resolved_["offload_dir"] = given_.json().value("offload_dir", Json());
  if (!offload.any()) return offload;

  // The output's folder may not exist yet. The file has no name, so any folder of that file system will do.
  std::filesystem::path beside_output = std::filesystem::absolute(out());
  while (!std::filesystem::is_directory(beside_output)) beside_output = beside_output.parent_path();
  offload.folder = given_.text("offload_dir").value_or(beside_output);
  return offload;
}

AdamWOptions Settings::adamw(at::ScalarType dtype) {
  AdamWOptions options;
  std::vector<double> betas;
  given_.each("betas", [&](const Fields& beta, const std::string& key) {
    betas.push_back(beta.required(key, beta.fraction(key)));
  });
  if (!given_.has("betas")) betas = {options.beta1, options.beta2};
  if (betas.size() != 2) given_.refuse("betas", "it must be two numbers");
  resolved_["betas"] = betas;
  options.beta1 = betas[0];
  options.beta2 = betas[1];
  options.eps = number("eps", options.eps);
  options.weight_decay = number("weight_decay", options.weight_decay);
  options.moments = settle_choice<at::ScalarType>(
      "moments", {{"fp32", at::kFloat}, {"bf16", at::kBFloat16}, {"8bit", at::kByte}}, at::kFloat);

  const Master natural = dtype == at::kHalf ? Master::Separate : Master::Shared;
  options.master =
      settle_choice<Master>("master", {{"shared", Master::Shared}, {"separate", Master::Separate}}, natural);
  if (dtype != at::kBFloat16 && options.master != natural) {
    given_.refuse("master", dtype == at::kHalf ? "an fp16 weight is not the upper half of its master"
                                               : "fp32 weights are their own masters");
  }
  return options;
}

Stress Settings::stress() {
  const Fields stress = given_.object("stress");
  resolved_["stress"] = stress.json();
  return {.reference_kernels = stress.flag("reference_kernels").value_or(false),
          .poison = stress.flag("poison").value_or(false),
          .max_delay = std::chrono::microseconds(stress.integer("max_delay_us", 0).value_or(0)),
          .latency = std::chrono::microseconds(stress.integer("latency_us", 0).value_or(0))};
}

EngineOptions Settings::engine(int64_t seq_len) {
  EngineOptions options{.device = device(), .dtype = dtype()};
  options.layout = layout();
  options.microbatches = static_cast<int>(batch_size() / options.layout.dp / micro_batch_size(seq_len));
  options.schedule = schedule(options.layout.pp);
  options.sharding = sharding(options.layout.dp);
  options.offload = offload();
  options.adamw = adamw(options.dtype);
  options.clip = number("clip", options.clip);
  options.loss_scale.initial =
      settle("loss_scale", given_.number("loss_scale", 1), options.loss_scale.initial);
  if (given_.has("loss_scale") && options.dtype != at::kHalf)
    given_.refuse("loss_scale", "only --dtype fp16 scales the loss");
  options.seed = seed();
  options.trace = flag("trace", false);
  options.stress = stress();
  return options;
}

CheckpointOptions Settings::checkpoints() {
  CheckpointOptions options{.root = checkpoint_root(out())};
  options.save_every = integer("save_every", 0, options.save_every);
  options.keep = integer("keep_checkpoints", 1, options.keep);
  options.resume = flag("resume", options.resume);
  return options;
}

std::optional<ValidationOptions> Settings::validation(int64_t steps) {
  constexpr int64_t kValidations = 10;
  std::vector<DataSource> data = read_data_sources(given_, "val_data");
  resolved_["val_data"] = given_.json().value("val_data", Json());
  if (!data.empty()) {
    return ValidationOptions{std::move(data), integer("val_every", 1, ceil_div(steps, kValidations)),
                             most_samples("val_samples")};
  }
  for (const char* key : {"val_every", "val_samples"}) {
    if (given_.has(key)) given_.refuse(key, "there is no --val-data");
  }
  return std::nullopt;
}

int64_t Settings::most_samples(const std::string& key) {
  resolved_[key] = given_.json().value(key, Json());
  return given_.integer(key, 1).value_or(INT64_MAX);
}

void Settings::refuse_unknown() const {
  for (const auto& [key, value] : given_.json().items()) {
    FULLBORE_REQUIRE(resolved_.contains(key), flag_name(key), " is not a setting.");
  }
}

}  // namespace fullbore
