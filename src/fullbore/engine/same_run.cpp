#include "fullbore/engine/same_run.h"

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
  for (const DecoderConfig::Layer& layer : model.layers)
    attention.push_back({layer.attention_scale, layer.window});
  return {{"number of layers", model.layers.size()},
          {"vocabulary", model.vocabulary},
          {"hidden size", model.hidden},
          {"MLP size", model.mlp_hidden},
          {"number of heads", model.heads},
          {"number of KV heads", model.kv_heads},
          {"head size", model.head_size},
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

Facts facts_of_data(const Json& data) {
  return {{"--seq-len", data.at("seq_len")},
          {"--seed", data.at("seed")},
          {"--no-shuffle", data.at("shuffle") == false},
          {"the content of --data", Json::array({data.at("fingerprint")})}};
}

// Lists are shown to nobody, as they would mean nothing to a user.
void require_same_facts(const Facts& now, const Facts& saved, std::string_view whose,
                        const std::filesystem::path& checkpoint) {
  for (size_t i = 0; i < now.size(); ++i) {
    const auto& [name, value] = now[i];
    const Json& earlier = saved[i].second;
    FULLBORE_REQUIRE(
        value == earlier, "Cannot resume from ", checkpoint.string(), ": ", whose, name,
        value.is_array() || earlier.is_array() ? " has changed" : cat(" is ", value, ", but was ", earlier),
        ". Give what that run had, or choose another --out.");
  }
}

}  // namespace

Json identify_data(const Samples& samples, const SampleOptions& options) {
  return {{"fingerprint", samples.fingerprint()},
          {"seq_len", options.seq_len},
          {"seed", options.seed},
          {"shuffle", options.shuffle}};
}

void require_same_data(const Json& now, const Json& saved, const std::filesystem::path& checkpoint) {
  require_same_facts(facts_of_data(now), facts_of_data(saved), "", checkpoint);
}

void require_same_model(const DecoderConfig& model, const CheckpointReader& checkpoint) {
  require_same_facts(facts_of(model), facts_of(saved_config(checkpoint).decoder()),
                     "--model is another model, whose ", checkpoint.folder());
}

}  // namespace fullbore
