#include "fullbore/models/hf_tensors.h"

#include <ATen/ops/cat.h>

#include <array>
#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace fullbore {
namespace {

// A part of a name: ours, and a family's.
using Synonyms = std::pair<std::string_view, std::string_view>;

constexpr auto kGpt2Names = std::to_array<Synonyms>({
    {"model.embed_tokens", "transformer.wte"},
    {"model.embed_positions", "transformer.wpe"},
    {"model.layers", "transformer.h"},
    {"model.norm", "transformer.ln_f"},
    {"input_layernorm", "ln_1"},
    {"post_attention_layernorm", "ln_2"},
    {"self_attn.q_proj", "attn.c_attn"},
    {"self_attn.k_proj", "attn.c_attn"},
    {"self_attn.v_proj", "attn.c_attn"},
    {"self_attn.o_proj", "attn.c_proj"},
    {"mlp.up_proj", "mlp.c_fc"},
    {"mlp.down_proj", "mlp.c_proj"},
});

constexpr auto kMixtralNames = std::to_array<Synonyms>({
    {".mlp.", ".block_sparse_moe."},
    {".gate_proj.", ".w1."},
    {".up_proj.", ".w3."},
    {".down_proj.", ".w2."},
});

void replace_part(std::string& name, std::string_view from, std::string_view to) {
  if (const size_t at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
}

HfTensor stored_as(const ParameterSpec& spec, Naming naming) {
  HfTensor tensor{.name = spec.name};
  if (naming == Naming::Llama) return tensor;
  using Names = std::span<const Synonyms>;
  for (const auto& [ours, theirs] : naming == Naming::Gpt2 ? Names(kGpt2Names) : Names(kMixtralNames))
    replace_part(tensor.name, ours, theirs);
  tensor.transposed = tensor.name.starts_with("transformer.h.") && spec.shape.size() == 2;
  return tensor;
}

}  // namespace

std::vector<int64_t> HfTensor::shape() const {
  std::vector<int64_t> shape = parts.front()->spec().shape;
  shape[0] *= std::ssize(parts);
  if (transposed) std::swap(shape[0], shape[1]);
  return shape;
}

std::vector<at::Tensor> HfTensor::fetch_parts(const ParameterValues& values) const {
  std::vector<at::Tensor> fetched;
  fetched.reserve(parts.size());
  for (const Parameter* part : parts) fetched.push_back(values(*part));
  return fetched;
}

at::Tensor HfTensor::join(const std::vector<at::Tensor>& values) const {
  const at::Tensor rows = values.size() == 1 ? values[0] : at::cat(values);
  return transposed ? rows.t().contiguous() : rows;
}

at::Tensor HfTensor::part(const at::Tensor& whole, size_t index) const {
  return (transposed ? whole.t() : whole).chunk(std::ssize(parts))[index];
}

std::vector<HfTensor> hf_tensors(const std::vector<Parameter*>& parameters, Naming naming) {
  std::vector<HfTensor> tensors;
  std::unordered_map<std::string, size_t> index_of;
  for (const Parameter* parameter : parameters) {
    HfTensor tensor = stored_as(parameter->spec(), naming);
    const auto [place, is_new] = index_of.try_emplace(tensor.name, tensors.size());
    if (is_new) tensors.push_back(std::move(tensor));
    tensors[place->second].parts.push_back(parameter);
  }
  return tensors;
}

std::string bare_name(std::string name) {
  for (const auto& [ours, theirs] : kMixtralNames) replace_part(name, theirs, ours);
  for (const std::string_view prefix : {"model.", "transformer."}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

std::optional<FusedPlace> fused_place(const std::string& name) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t at = name.find(kExperts);
  if (at == std::string::npos) return std::nullopt;
  const std::string scope = name.substr(0, at + kExperts.size());
  const int64_t expert = std::stoll(name.substr(scope.size()));
  if (name.ends_with(".down_proj.weight")) return FusedPlace{scope + "down_proj", expert, 0, 1};
  return FusedPlace{scope + "gate_up_proj", expert, name.ends_with(".up_proj.weight") ? 1 : 0, 2};
}

bool is_stale_buffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

}  // namespace fullbore
