#include "fullbore/engine/trainer.h"

#include <algorithm>
#include <iterator>
#include <optional>

#include "fullbore/base/error.h"
#include "fullbore/base/files.h"
#include "fullbore/base/run_files.h"
#include "fullbore/checkpoint/export.h"
#include "fullbore/engine/same_run.h"

namespace fullbore {
namespace {

constexpr const char* kMetricsFile = "metrics.jsonl";

// Without the lines that an earlier run wrote after `step`.
LogFile open_metrics(const std::filesystem::path& out, int64_t step) {
  make_folder(out);
  if (step == 0) return LogFile(out / kMetricsFile);
  return LogFile(out / kMetricsFile, [step](std::string_view text) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    return line.contains("step") && line["step"] <= step;
  });
}

}  // namespace

Trainer::Trainer(Json settings, const World& world)
    : settings_(std::move(settings)),
      out_(settings_.out()),
      processor_(settings_.processor()),
      folder_(settings_.model()),
      sampling_(settings_.sampling(folder_.config().decoder())),
      feed_(Samples(settings_.data(), sampling_), settings_.batch_shape(sampling_.seq_len)),
      learning_rate_(settings_.learning_rate(feed_.samples().size(), folder_.has_weights())),
      options_(settings_.engine(sampling_.seq_len)) {
  FULLBORE_REQUIRE(feed_.samples().size() >= feed_.batch_size(), "The data has ", feed_.samples().tokens(),
                   " tokens, too few for one batch of ", feed_.batch_size(), " sequences of ",
                   sampling_.seq_len, ". Add data, or lower --batch-size or --seq-len.");
  if (const std::optional<ValidationOptions> validation = settings_.validation(learning_rate_.steps)) {
    validation_ = feed_once(validation->data, sampling_, settings_.batch_shape(sampling_.seq_len),
                            validation->most_samples);
    validate_every_ = validation->every;
  }
  nn::Model model =
      make_decoder(settings_.decoder(folder_.config().decoder()), {options_.layout, world.rank});
  CheckpointOptions checkpoints = settings_.checkpoints();
  // A resumed run will not take the steps up to its checkpoint again, so their lines must not be lost.
  checkpoints.before_commit = [metrics = out_ / kMetricsFile] {
    if (std::filesystem::is_regular_file(metrics)) sync_file(metrics);
  };
  settings_.refuse_unknown();
  tensors_ = hf_tensors(nn::parameters_of(model), folder_.config().naming());
  const ParameterValues weights = folder_.has_weights() ? folder_.reader(tensors_) : nullptr;

  processor_.use_on_this_thread();
  inputs_ = identify_inputs(folder_, feed_.samples(), sampling_);
  options_.initializes = false;
  // The engine comes first, since it refuses an impossible layout before it connects.
  engine_ = std::make_unique<Engine>(std::move(model), feed_.typical(), options_, world);
  checkpoints_ = std::make_unique<Checkpoints>(std::move(checkpoints), options_, world);
  if (checkpoints_->has_one_to_resume()) {
    resume();
  } else {
    engine_->initialize(weights);
  }
}

void Trainer::resume() {
  const Json run = checkpoints_->resume(*engine_, [this](const CheckpointReader& checkpoint) {
    require_same_run(folder_.config().decoder(), inputs_, checkpoint);
    FULLBORE_REQUIRE(checkpoint.step() <= learning_rate_.steps, "--steps is ", learning_rate_.steps, ", but ",
                     checkpoint.folder().string(), " has reached step ", checkpoint.step(),
                     ". Raise --steps, or take its model with `fullbore export`.");
  });
  inputs_ = run.at("inputs");  // With the first weights, which this model may lack.
  start_position_ = run.at("position");
  changes_ = describe_changes(settings_.resolved(), run.at("settings"));
}

void Trainer::save(int64_t step, SmallFiles files, bool waits) {
  saving_step_ = step;
  files[kSavedConfig] = folder_.config().exported(options_.dtype).dump(2) + "\n";
  Json run{{"settings", settings_.resolved()}, {"inputs", inputs_}, {"position", position_after(step)}};
  checkpoints_->save(*engine_, step, std::move(run), std::move(files));
  if (waits) checkpoints_->finish();
  saving_step_ = 0;
}

std::string Trainer::activity() const {
  const int64_t step = saving_step_;
  return step > 0 ? cat("the checkpoint of step ", step) : engine_->activity();
}

std::string Trainer::describe() const {
  int64_t parameters = 0;
  for (const Parameter* parameter : nn::parameters_of(engine_->model()))
    parameters += parameter->spec().numel();

  std::vector<std::vector<std::string>> blocks_by_rank(options_.layout.pp);
  for (size_t block = 0; block < engine_->model().size(); ++block) {
    blocks_by_rank[engine_->scheduler().rank_of_block()[block]].push_back(engine_->model()[block]->name());
  }

  std::vector<std::string> warnings = warnings_of(folder_, feed_.samples(), sampling_);
  if (validation_) std::ranges::copy(validation_->samples().warnings(), std::back_inserter(warnings));
  std::ranges::copy(checkpoints_->warnings(), std::back_inserter(warnings));
  if (changes_) warnings.push_back(*changes_);
  if (learning_rate_.warmup_steps > learning_rate_.steps) {
    warnings.emplace_back("--warmup-steps is more than --steps, so the rate never reaches --lr.");
  }
  return Json{{"settings", settings_.resolved()},
              {"parameters", parameters},
              {"samples", feed_.samples().size()},
              {"tokens", feed_.samples().tokens()},
              {"inputs", inputs_},
              {"blocks_by_rank", blocks_by_rank},
              {"warnings", warnings},
              {"resumed_from", checkpoints_->resumed_from()}}
      .dump();
}

int64_t Trainer::position_after(int64_t step) const {
  return start_position_ + (step - checkpoints_->resumed_from()) * feed_.batch_size();
}

Batch Trainer::batch(int64_t step) const {
  Batch batch = feed_.batch(position_after(step - 1), engine_->mesh());
  batch.step = step;
  batch.lr = learning_rate_.at(step);
  return batch;
}

bool Trainer::validates_after(int64_t step) const {
  return validation_ && (step % validate_every_ == 0 || step == learning_rate_.steps);
}

void Trainer::validate(StepResult& result) {
  if (!validation_) return;
  if (const auto totals = evaluate(*engine_, *validation_, result.step))
    result.metrics["val_loss"] = totals->loss();
  result.stop = engine_->is_stopping();
}

bool Trainer::run(const std::function<void(const std::string&)>& on_step, const SmallFiles& companions) {
  processor_.use_on_this_thread();
  const bool writes = engine_->mesh().rank == 0;
  int64_t step = checkpoints_->resumed_from();
  std::optional<LogFile> metrics = writes ? std::optional(open_metrics(out_, step)) : std::nullopt;

  const auto batch_after = [this](int64_t taken) {
    return taken < learning_rate_.steps ? std::optional(batch(taken + 1)) : std::nullopt;
  };
  for (std::optional<Batch> next = batch_after(step); next;) {
    const Batch current = *std::exchange(next, batch_after(++step));
    const bool validates = validates_after(step);
    StepResult result = engine_->step(current, next && !validates ? &*next : nullptr);
    if (validates) validate(result);
    const std::string line = to_json(result);
    if (metrics) metrics->add(line);
    on_step(line);

    if (result.stop) next.reset();
    if (result.stop || checkpoints_->is_due(step, !next)) save(step, companions, /*waits=*/!next);
    // Ranks learn of a failed save at different times. This way they all throw it after the same step.
    if (checkpoints_->failed()) request_stop();
  }

  if (options_.trace && step > checkpoints_->resumed_from()) {
    const std::string trace = engine_->gather_trace();
    if (writes) write_text(out_ / "trace.json", trace);
  }
  return step == learning_rate_.steps;
}

void Trainer::export_model(const std::filesystem::path& folder) {
  processor_.use_on_this_thread();
  const ParameterValues weights = [this](const Parameter& parameter) {
    return engine_->state().gather(parameter);
  };
  if (engine_->mesh().rank == 0)
    return write_hf_folder(folder, folder_.config(), tensors_, options_.dtype, weights);
  for (const HfTensor& tensor : tensors_) tensor.fetch_parts(weights);
  synchronize(processor_.device);  // A GPU has only queued the sends, and this rank is about to exit.
}

std::map<std::string, at::Tensor> Trainer::first_gradients() {
  processor_.use_on_this_thread();
  const Batch first = batch(checkpoints_->resumed_from() + 1);
  engine_->compute_gradients(first);
  std::map<std::string, at::Tensor> gradients;
  for (const HfTensor& tensor : tensors_) {
    const std::vector<at::Tensor> parts = tensor.fetch_parts(
        [this](const Parameter& part) { return engine_->state().gather(part, State::Part::Gradient); });
    if (engine_->mesh().rank == 0) gradients[tensor.name] = tensor.join(parts);
  }
  engine_->apply_gradients(first);
  return gradients;
}

}  // namespace fullbore
