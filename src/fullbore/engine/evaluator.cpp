#include "fullbore/engine/evaluator.h"

namespace fullbore {

Evaluator::Evaluator(Json settings, World world)
    : settings_(std::move(settings)),
      processor_(settings_.processor()),
      folder_(settings_.model()),
      sampling_(settings_.sampling(folder_.config().decoder())),
      feed_(feed_once(settings_.data(), sampling_, settings_.batch_shape(sampling_.seq_len),
                      settings_.most_samples("samples"))) {
  FULLBORE_REQUIRE(folder_.has_weights(), settings_.model().string(), " has no weights to evaluate.");
  EngineOptions options = settings_.engine(sampling_.seq_len);
  options.schedule = {};  // Only the forwards run, and those follow each other alike under any schedule.
  nn::Model model =
      nn::frozen(make_decoder(settings_.decoder(folder_.config().decoder()), {options.layout, world.rank}));
  settings_.refuse_unknown();
  const ParameterValues weights =
      folder_.reader(hf_tensors(nn::parameters_of(model), folder_.config().naming()));

  processor_.use_on_this_thread();
  engine_ = std::make_unique<Engine>(std::move(model), feed_.typical(), options, std::move(world), weights);
}

std::string Evaluator::describe() const {
  const std::vector<std::string> warnings = warnings_of(folder_, feed_.samples(), sampling_);
  return Json{{"settings", settings_.resolved()}, {"samples", feed_.end()}, {"warnings", warnings}}.dump();
}

void Evaluator::run(const std::function<void(const std::string&)>& on_batch) {
  processor_.use_on_this_thread();
  evaluate(*engine_, feed_, /*step=*/0, [&](const Evaluation& total) {
    on_batch(Json{{"samples", total.samples}, {"tokens", total.tokens}, {"loss", total.loss()}}.dump());
  });
}

}  // namespace fullbore
