#include "fullbore/models/hf_config.h"

#include <cmath>
#include <set>

#include "fullbore/base/error.h"
#include "fullbore/base/fields.h"
#include "fullbore/models/hf_rotary.h"

// What is absent from a file has the default that transformers gives it.
namespace fullbore {
namespace {

using kernels::Activation;

constexpr int64_t kMostLayers = 10'000;
constexpr int64_t kMostExperts = 10'000;
constexpr int64_t kDefaultWindow = 4096;

Activation read_activation(const Fields& config, const char* key, Activation otherwise) {
  const Choices<Activation> activations{
      {"silu", Activation::Silu},          {"swish", Activation::Silu},
      {"gelu", Activation::Gelu},          {"gelu_new", Activation::GeluTanh},
      {"gelu_fast", Activation::GeluTanh}, {"gelu_pytorch_tanh", Activation::GeluTanh},
      {"relu", Activation::Relu}};
  return config.choice(key, activations).value_or(otherwise);
}

// Here null means none, and only absence means the default.
int64_t read_window(const Fields& config) {
  return config.json().contains("sliding_window") ? config.integer("sliding_window", 1).value_or(0)
                                                  : kDefaultWindow;
}

struct LlamaDefaults {
  int64_t vocabulary;
  int64_t mlp_hidden;
  int64_t context;
  std::optional<int64_t> kv_heads;   // Otherwise as many as heads.
  std::optional<int64_t> head_size;  // Otherwise hidden / heads.
  int64_t hidden = 4096;
  int64_t layers = 32;
  double theta = RotaryConfig().theta;
  double norm_eps = 1e-6;
};

DecoderConfig read_llama_like(const Fields& config, const LlamaDefaults& defaults) {
  DecoderConfig decoder;
  decoder.vocabulary = config.integer("vocab_size", 1).value_or(defaults.vocabulary);
  decoder.hidden = config.integer("hidden_size", 1).value_or(defaults.hidden);
  decoder.mlp_hidden = config.integer("intermediate_size", 1).value_or(defaults.mlp_hidden);
  decoder.context = config.integer("max_position_embeddings", 1).value_or(defaults.context);
  decoder.heads = config.integer("num_attention_heads", 1).value_or(32);

  const char* kv_heads = "num_key_value_heads";
  decoder.kv_heads = (config.json().contains(kv_heads) ? config.integer(kv_heads, 1) : defaults.kv_heads)
                         .value_or(decoder.heads);
  if (decoder.heads % decoder.kv_heads != 0)
    config.refuse(kv_heads, cat("it must divide the ", decoder.heads, " heads"));
  decoder.head_size =
      config.integer("head_dim", 1).value_or(defaults.head_size.value_or(decoder.hidden / decoder.heads));
  if (decoder.head_size == 0 || decoder.head_size % 2 != 0) {
    config.refuse("head_dim", cat("rotary embeddings need an even head size, not ", decoder.head_size));
  }
  decoder.layers.assign(config.integer("num_hidden_layers", 1, kMostLayers).value_or(defaults.layers),
                        {.attention_scale = 1 / std::sqrt(decoder.head_size)});

  decoder.rotary = read_rotary(config, decoder.context, defaults.theta);
  decoder.norm_eps = config.number("rms_norm_eps").value_or(defaults.norm_eps);
  decoder.activation = read_activation(config, "hidden_act", Activation::Silu);
  decoder.dropouts.attention = config.fraction("attention_dropout").value_or(0);
  decoder.tied_embeddings = config.flag("tie_word_embeddings").value_or(false);
  if (const auto token = config.integer("pad_token_id", -decoder.vocabulary, decoder.vocabulary - 1)) {
    decoder.padding_token = (*token + decoder.vocabulary) % decoder.vocabulary;
  }
  decoder.init_deviation = decoder.output_init_deviation = config.number("initializer_range").value_or(0.02);
  return decoder;
}

void read_attention_bias(const Fields& config, DecoderConfig& decoder) {
  decoder.biases.query_key_value = decoder.biases.attention_output =
      config.flag("attention_bias").value_or(false);
}

int64_t read_qwen_window(const Fields& config) {
  return config.flag("use_sliding_window").value_or(false) ? read_window(config) : 0;
}

void read_qwen_windows(const Fields& config, DecoderConfig& decoder) {
  const int64_t window = read_qwen_window(config);
  std::vector<bool> slides;
  config.each("layer_types", [&](const Fields& element, const std::string& key) {
    slides.push_back(element.required(
        key, element.choice<bool>(key, {{"full_attention", false}, {"sliding_attention", true}})));
    if (slides.back() && window == 0)
      element.refuse(key, "that needs use_sliding_window and a sliding_window");
  });
  if (config.has("layer_types") && slides.size() != decoder.layers.size()) {
    config.refuse("layer_types", cat("the model has ", decoder.layers.size(), " layers"));
  }
  const int64_t first_sliding = config.integer("max_window_layers", 0).value_or(28);
  for (int64_t layer = 0; layer < std::ssize(decoder.layers); ++layer) {
    if (slides.empty() ? layer >= first_sliding : slides[layer]) decoder.layers[layer].window = window;
  }
}

DecoderConfig read_llama(const Fields& config) {
  DecoderConfig decoder =
      read_llama_like(config, {.vocabulary = 32000, .mlp_hidden = 11008, .context = 2048});
  if (decoder.hidden % decoder.heads != 0)
    config.refuse("hidden_size", cat("it must be a multiple of the ", decoder.heads, " heads"));
  read_attention_bias(config, decoder);
  decoder.biases.mlp = config.flag("mlp_bias").value_or(false);
  return decoder;
}

DecoderConfig read_mistral(const Fields& config) {
  if (config.has("layer_types"))
    config.refuse("layer_types", "a mistral model has one window for all layers");
  DecoderConfig decoder =
      read_llama_like(config, {.vocabulary = 32000, .mlp_hidden = 14336, .context = 131072, .kv_heads = 8});
  for (DecoderConfig::Layer& layer : decoder.layers) layer.window = read_window(config);
  return decoder;
}

constexpr LlamaDefaults kQwenDefaults{
    .vocabulary = 151936, .mlp_hidden = 22016, .context = 32768, .kv_heads = 32};

DecoderConfig read_qwen2(const Fields& config) {
  DecoderConfig decoder = read_llama_like(config, kQwenDefaults);
  decoder.biases.query_key_value = true;
  read_qwen_windows(config, decoder);
  return decoder;
}

DecoderConfig read_qwen3(const Fields& config) {
  LlamaDefaults defaults = kQwenDefaults;
  defaults.head_size = 128;
  DecoderConfig decoder = read_llama_like(config, defaults);
  decoder.norms_query_and_key = true;
  read_attention_bias(config, decoder);
  read_qwen_windows(config, decoder);
  return decoder;
}

// Fills in the routing, whose defaults `experts` has.
DecoderConfig::Experts read_routing(const Fields& config, DecoderConfig::Experts experts, int64_t least) {
  const std::optional<int64_t> local = config.integer("num_local_experts", least, kMostExperts);
  experts.count = config.integer("num_experts", least, kMostExperts).value_or(local.value_or(experts.count));
  if (local && local != experts.count) config.refuse("num_experts", cat("num_local_experts is ", *local));
  experts.chosen = config.integer("num_experts_per_tok", 1).value_or(experts.chosen);
  if (experts.count > 0 && experts.chosen > experts.count)
    config.refuse("num_experts_per_tok",
                  cat("a token cannot choose ", experts.chosen, " of ", experts.count, " experts"));
  if (config.flag("output_router_logits").value_or(false))
    experts.balance_loss = config.number("router_aux_loss_coef").value_or(0.001);
  return experts;
}

DecoderConfig read_mixtral(const Fields& config) {
  if (config.number("router_jitter_noise").value_or(0) > 0)
    config.refuse("router_jitter_noise", "Fullbore does not implement it. Set it to 0");
  DecoderConfig decoder = read_llama_like(config, {.vocabulary = 32000,
                                                   .mlp_hidden = 14336,
                                                   .context = 131072,
                                                   .kv_heads = 8,
                                                   .theta = 1e6,
                                                   .norm_eps = 1e-5});
  decoder.experts =
      read_routing(config, {.count = 8, .chosen = 2, .hidden = decoder.mlp_hidden}, /*least=*/1);
  for (DecoderConfig::Layer& layer : decoder.layers) {
    layer.window = config.integer("sliding_window", 1).value_or(0);
    layer.has_experts = true;
  }
  return decoder;
}

DecoderConfig read_qwen3_moe(const Fields& config) {
  DecoderConfig decoder = read_llama_like(config, {.vocabulary = 151936,
                                                   .mlp_hidden = 6144,
                                                   .context = 32768,
                                                   .kv_heads = 4,
                                                   .hidden = 2048,
                                                   .layers = 24});
  decoder.norms_query_and_key = true;
  read_attention_bias(config, decoder);
  decoder.experts = read_routing(config,
                                 {.count = 128,
                                  .chosen = 8,
                                  .hidden = config.integer("moe_intermediate_size", 1).value_or(768),
                                  .renormalizes = config.flag("norm_topk_prob").value_or(false)},
                                 /*least=*/0);

  std::set<int64_t> dense;
  config.each("mlp_only_layers", [&](const Fields& element, const std::string& key) {
    dense.insert(element.required(key, element.integer(key, 0)));
  });
  const int64_t step = config.integer("decoder_sparse_step", 1).value_or(1);
  for (int64_t layer = 0; layer < std::ssize(decoder.layers); ++layer) {
    decoder.layers[layer].window = read_qwen_window(config);
    decoder.layers[layer].has_experts =
        decoder.experts.count > 0 && (layer + 1) % step == 0 && !dense.contains(layer);
  }
  return decoder;
}

DecoderConfig read_gpt2(const Fields& config) {
  // transformers also takes the names that other families use, and lets them win.
  const auto size = [&](const char* key, const char* alias, int64_t otherwise, int64_t most = INT32_MAX) {
    return config.integer(config.has(alias) ? alias : key, 1, most).value_or(otherwise);
  };
  DecoderConfig decoder;
  decoder.vocabulary = config.integer("vocab_size", 1).value_or(50257);
  decoder.hidden = size("n_embd", "hidden_size", 768);
  decoder.mlp_hidden = config.integer("n_inner", 1).value_or(4 * decoder.hidden);
  decoder.context = size("n_positions", "max_position_embeddings", 1024);
  decoder.heads = decoder.kv_heads = size("n_head", "num_attention_heads", 12);
  if (decoder.hidden % decoder.heads != 0)
    config.refuse("n_head", cat("it must divide n_embd, ", decoder.hidden));
  decoder.head_size = decoder.hidden / decoder.heads;

  const int64_t layers = size("n_layer", "num_hidden_layers", 12, kMostLayers);
  const double scale =
      config.flag("scale_attn_weights").value_or(true) ? 1 / std::sqrt(decoder.head_size) : 1;
  const bool by_depth = config.flag("scale_attn_by_inverse_layer_idx").value_or(false);
  for (int64_t depth = 1; depth <= layers; ++depth) {
    decoder.layers.push_back({.attention_scale = by_depth ? scale / static_cast<double>(depth) : scale});
  }

  // reorder_and_upcast_attn asks for attention in fp32, which it always is.
  decoder.norm = kernels::NormKind::Layer;
  decoder.norm_eps = config.number("layer_norm_epsilon").value_or(1e-5);
  decoder.activation = read_activation(config, "activation_function", Activation::GeluTanh);
  decoder.gated_mlp = false;
  decoder.biases = {.query_key_value = true, .attention_output = true, .mlp = true};
  decoder.dropouts = {.embedding = config.fraction("embd_pdrop").value_or(0.1),
                      .attention = config.fraction("attn_pdrop").value_or(0.1),
                      .residual = config.fraction("resid_pdrop").value_or(0.1)};
  decoder.tied_embeddings = config.flag("tie_word_embeddings").value_or(true);
  decoder.init_deviation = config.number("initializer_range").value_or(0.02);
  decoder.output_init_deviation = decoder.init_deviation / std::sqrt(2 * layers);
  return decoder;
}

struct Family {
  DecoderConfig (*read)(const Fields&);
  const char* architecture;
  Naming naming = Naming::Llama;
};

Choices<Family> families() {
  return {{"llama", {read_llama, "LlamaForCausalLM"}},
          {"mistral", {read_mistral, "MistralForCausalLM"}},
          {"qwen2", {read_qwen2, "Qwen2ForCausalLM"}},
          {"qwen3", {read_qwen3, "Qwen3ForCausalLM"}},
          {"mixtral", {read_mixtral, "MixtralForCausalLM", Naming::Mixtral}},
          {"qwen3_moe", {read_qwen3_moe, "Qwen3MoeForCausalLM"}},
          {"gpt2", {read_gpt2, "GPT2LMHeadModel", Naming::Gpt2}}};
}

void refuse_unimplemented(const Fields& config) {
  for (const char* key :
       {"quantization_config", "auto_map", "per_layer_config", "pruned_heads", "transformers_weights"}) {
    if (config.has(key) && !config.json()[key].empty()) config.refuse(key, "Fullbore does not implement it");
  }
  for (const char* key :
       {"add_cross_attention", "is_encoder_decoder", "rope_interleaved", "use_bidirectional_attention"}) {
    if (config.flag(key).value_or(false)) config.refuse(key, "Fullbore does not implement it");
  }
  if (!config.flag("is_causal").value_or(true)) config.refuse("is_causal", "Fullbore's attention is causal");
}

}  // namespace

HfConfig::HfConfig(Json json, const std::string& source) : json_(std::move(json)) {
  FULLBORE_REQUIRE(json_.is_object(), source, " does not hold a JSON object.");
  const Fields config(json_, [&](const std::string& key) { return cat(source, ": ", key); });
  const Family family = config.required("model_type", config.choice("model_type", families()));
  refuse_unimplemented(config);
  decoder_ = family.read(config);
  naming_ = family.naming;
  architecture_ = family.architecture;
}

Json HfConfig::exported(at::ScalarType dtype) const {
  Json config = json_;
  config["architectures"] = Json::array({architecture_});
  config["tie_word_embeddings"] = decoder_.tied_embeddings;
  config["dtype"] = config["torch_dtype"] = name_of<at::ScalarType>(
      dtype, {{"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}});
  if (decoder_.rotary) write_rotary(*decoder_.rotary, config);
  if (decoder_.experts.count > 0)
    config["num_experts"] = config["num_local_experts"] = decoder_.experts.count;
  return config;
}

}  // namespace fullbore
