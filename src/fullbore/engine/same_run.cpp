#include "fullbore/engine/same_run.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "fullbore/checkpoint/export.h"

namespace fullbore {
namespace {

// Values under the names that a message gives them, the most telling first.
using Facts = std::vector<std::pair<std::string_view, Json>>;

Json facts_of(const RotaryConfig& rotary) {
  return {rotary.theta,      rotary.scaling,    rotary.factor,   rotary.original_context,
          rotary.slow_turns, rotary.fast_turns, rotary.truncate, rotary.amplitude};
}

Facts facts_of(const DecoderConfig& model) {
  Json attention = Json::array();
  Json has_experts = Json::array();
  for (const DecoderConfig::Layer& layer : model.layers) {
    attention.push_back({layer.attention_scale, layer.window});
    has_experts.push_back(layer.has_experts);
  }
  return {{"number of layers", model.layers.size()},
          {"vocabulary", model.vocabulary},
          {"hidden size", model.hidden},
          {"MLP size", model.mlp_hidden},
          {"number of heads", model.heads},
          {"number of KV heads", model.kv_heads},
          {"head size", model.head_size},
          {"number of experts", model.experts.count},
          {"number of experts for a token", model.experts.chosen},
          {"size of an expert", model.experts.hidden},
          {"choice of layers with experts", has_experts},
          {"renormalizing of the experts' weights", model.experts.renormalizes},
          {"number of learned positions", model.rotary ? 0 : model.context},
          {"tying of the embeddings", model.tied_embeddings},
          {"padding token", model.padding_token},
          {"norm's epsilon", model.norm_eps},
          {"kind of norm", Json::array({model.norm, model.norms_query_and_key})},
          {"activation", Json::array({model.activation, model.gated_mlp})},
          {"set of biases",
           Json::array({model.biases.query_key_value, model.biases.attention_output, model.biases.mlp})},
          {"rotary embedding", model.rotary ? facts_of(*model.rotary) : Json()},
          {"attention's scale or window", attention}};
}

Facts facts_of_data(const Json& inputs) {
  return {{"--seq-len", inputs.at("seq_len")},
          {"--seed", inputs.at("seed")},
          {"--no-shuffle", inputs.at("shuffle") == false},
          {"the data (the tokens of --data, its weights or its --pack)", Json::array({inputs.at("data")})}};
}

[[noreturn]] void refuse_to_resume(const CheckpointReader& checkpoint, std::string_view difference) {
  throw UserError(cat("Cannot resume from ", checkpoint.folder().string(), ": ", difference,
                      ". Give what that run had, or choose another --out."));
}

// Lists are shown to nobody, as they would mean nothing to a user.
void require_same_facts(const Facts& now, const Facts& saved, std::string_view whose,
                        const CheckpointReader& checkpoint) {
  for (size_t i = 0; i < now.size(); ++i) {
    const auto& [name, value] = now[i];
    const Json& earlier = saved[i].second;
    if (value == earlier) continue;
    const bool shown = !value.is_array() && !earlier.is_array();
    refuse_to_resume(checkpoint,
                     cat(whose, name, shown ? cat(" is ", value, ", but was ", earlier) : " has changed"));
  }
}

}  // namespace

Json identify_inputs(const HfFolder& model, const Samples& samples, const SampleOptions& options) {
  return {{"weights", model.has_weights() ? Json(model.fingerprint()) : Json()},
          {"data", samples.fingerprint()},
          {"seq_len", options.seq_len},
          {"seed", options.seed},
          {"shuffle", options.shuffle}};
}

void require_same_run(const DecoderConfig& model, const Json& inputs, const CheckpointReader& checkpoint) {
  const Json& saved = checkpoint.run().at("inputs");
  require_same_facts(facts_of(model), facts_of(saved_config(checkpoint).decoder()),
                     "--model is another model, whose ", checkpoint);
  if (const Json& weights = inputs.at("weights"); !weights.is_null() && weights != saved.at("weights"))
    refuse_to_resume(checkpoint,
                     "--model is another model, whose weights are not those that the run started from");
  require_same_facts(facts_of_data(inputs), facts_of_data(saved), "", checkpoint);
}

std::optional<std::string> describe_changes(const Json& settings, const Json& saved_settings) {
  constexpr std::array kFlags{"batch-size", "lr",      "lr-schedule",  "betas", "eps",    "weight-decay",
                              "clip",       "dropout", "balance-loss", "dtype", "moments"};
  const auto spell = [](const Json& value) -> std::string {
    if (value.is_null()) return "not given";
    return value.is_string() ? value.get<std::string>() : value.dump();
  };
  std::vector<std::string> changes;
  for (const std::string_view flag : kFlags) {
    std::string key(flag);
    std::ranges::replace(key, '-', '_');
    const Json now = settings.value(key, Json());
    const Json saved = saved_settings.value(key, Json());
    if (now != saved) changes.push_back(cat("--", flag, " is ", spell(now), ", but was ", spell(saved)));
  }
  if (changes.empty()) return std::nullopt;
  return cat("The run goes on with other settings: ", join(changes, "; "), ".");
}

}  // namespace fullbore
