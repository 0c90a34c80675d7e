#include "fullbore/engine/trainer.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>

#include "fullbore/base/error.h"
#include "fullbore/base/files.h"
#include "fullbore/base/run_files.h"

namespace fullbore {

Trainer::Trainer(Json settings, World world)
    : settings_(std::move(settings)),
      out_(settings_.out()),
      device_(settings_.device()),
      threads_(settings_.threads()),
      folder_(settings_.model()),
      sampling_(settings_.sampling(folder_.config().decoder())),
      samples_(settings_.data(), sampling_),
      batch_size_(settings_.batch_size()),
      micro_batch_size_(settings_.micro_batch_size(sampling_.seq_len)),
      learning_rate_(settings_.learning_rate(samples_.size(), folder_.has_weights())),
      options_(settings_.engine(sampling_.seq_len)) {
  FULLBORE_REQUIRE(samples_.size() >= batch_size_, "The data has ", samples_.tokens(),
                   " tokens, too few for one batch of ", batch_size_, " sequences of ", sampling_.seq_len,
                   ". Add data, or lower --batch-size or --seq-len.");
  nn::Model model =
      make_decoder(settings_.decoder(folder_.config().decoder()), {options_.layout, world.rank});
  settings_.refuse_unknown();
  tensors_ = hf_tensors(nn::parameters_of(model), folder_.config().naming());
  const ParameterValues weights = folder_.has_weights() ? folder_.reader(tensors_) : nullptr;

  use_this_thread();
  engine_ = std::make_unique<Engine>(std::move(model), microbatch(1, 0), options_, std::move(world), weights);
}

void Trainer::use_this_thread() const {
  at::internal::lazy_init_num_threads();  // Which would otherwise undo the next line later.
  at::set_num_threads(threads_);
  if (device_.has_index()) c10::impl::VirtualGuardImpl(device_.type()).setDevice(device_);
}

std::string Trainer::describe() const {
  int64_t parameters = 0;
  for (const Parameter* parameter : nn::parameters_of(engine_->model()))
    parameters += parameter->spec().numel();

  std::vector<std::vector<std::string>> blocks_by_rank(options_.layout.pp);
  for (size_t block = 0; block < engine_->model().size(); ++block) {
    blocks_by_rank[engine_->scheduler().rank_of_block()[block]].push_back(engine_->model()[block]->name());
  }

  std::vector<std::string> warnings = folder_.warnings();
  std::ranges::copy(samples_.warnings(), std::back_inserter(warnings));
  if (const int64_t context = folder_.config().decoder().context; sampling_.seq_len > context) {
    warnings.push_back(
        cat("--seq-len ", sampling_.seq_len, " is past the model's context of ", context, "."));
  }
  if (learning_rate_.warmup_steps > learning_rate_.steps) {
    warnings.emplace_back("--warmup-steps is more than --steps, so the rate never reaches --lr.");
  }
  return Json{{"settings", settings_.resolved()}, {"parameters", parameters},
              {"samples", samples_.size()},       {"tokens", samples_.tokens()},
              {"blocks_by_rank", blocks_by_rank}, {"warnings", warnings}}
      .dump();
}

nn::Microbatch Trainer::microbatch(int64_t step, int64_t index) const {
  const int64_t first_sample = index * micro_batch_size_;
  const Sequences rows = samples_.sequences((step - 1) * batch_size_ + first_sample, micro_batch_size_);
  return {.inputs = {rows.inputs}, .targets = rows.targets, .first_sample = first_sample};
}

// Microbatch j of the step runs on replica j mod dp.
Batch Trainer::batch(int64_t step) const {
  Batch batch{.step = step,
              .lr = learning_rate_.at(step),
              .tokens = samples_.count_targets((step - 1) * batch_size_, batch_size_)};
  for (int64_t index = engine_->mesh().replica(); index < batch_size_ / micro_batch_size_;
       index += options_.layout.dp) {
    batch.microbatches.push_back(microbatch(step, index));
  }
  return batch;
}

void Trainer::run(const std::function<void(const std::string&)>& on_step) {
  use_this_thread();
  const bool writes = engine_->mesh().rank == 0;
  std::optional<LogFile> metrics;
  if (writes) {
    make_folder(out_);
    metrics.emplace(out_ / "metrics.jsonl");
  }

  std::optional<Batch> next = batch(1);
  while (next) {
    const Batch current = *std::move(next);
    next = current.step < learning_rate_.steps ? std::optional(batch(current.step + 1)) : std::nullopt;
    const std::string line = to_json(engine_->step(current, next ? &*next : nullptr));
    if (metrics) metrics->add(line);
    on_step(line);
  }

  if (options_.trace) {
    const std::string trace = engine_->gather_trace();
    if (writes) write_text(out_ / "trace.json", trace);
  }
}

void Trainer::export_model(const std::filesystem::path& folder) {
  use_this_thread();
  const ParameterValues weights = [this](const Parameter& parameter) {
    return engine_->state().gather(parameter);
  };
  if (engine_->mesh().rank == 0)
    return write_hf_folder(folder, folder_.config(), tensors_, options_.dtype, weights);
  for (const HfTensor& tensor : tensors_) tensor.fetch_parts(weights);
  synchronize(device_);  // A GPU has only queued the sends, and this rank is about to exit.
}

std::map<std::string, at::Tensor> Trainer::first_gradients() {
  use_this_thread();
  const Batch first = batch(1);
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
