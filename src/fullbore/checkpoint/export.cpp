#include "fullbore/checkpoint/export.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "fullbore/base/fields.h"
#include "fullbore/base/files.h"
#include "fullbore/checkpoint/folders.h"
#include "fullbore/checkpoint/hf_folder.h"

namespace fullbore {
namespace {

// The masters, rounded as training rounds them.
at::Tensor read_weight(CheckpointReader& checkpoint, const ParameterSpec& spec, at::ScalarType dtype) {
  constexpr int64_t kAtOnce = int64_t{4} << 20;
  at::Tensor weight = at::empty(spec.shape, dtype);
  Region region{.name = spec.name, .shape = spec.shape, .slice = Slice::whole(spec.shape), .frozen = true};
  for (; region.offset < spec.numel(); region.offset += kAtOnce) {
    region.count = std::min(kAtOnce, spec.numel() - region.offset);
    const at::Tensor master = checkpoint.read(region, at::kFloat).master;
    weight.view(-1).narrow(0, region.offset, region.count).copy_(master.narrow(0, 0, region.count));
  }
  return weight;
}

at::ScalarType training_dtype(const Json& config, const std::string& source) {
  const Fields fields(config, [&](const std::string& key) { return cat(source, ": ", key); });
  return fields.required(
      "dtype", fields.choice<at::ScalarType>(
                   "dtype", {{"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}}));
}

}  // namespace

void export_checkpoint(CheckpointReader& checkpoint, const std::filesystem::path& folder,
                       std::optional<at::ScalarType> dtype) {
  std::map<std::string, std::string> files = checkpoint.files();
  const auto config_file = files.extract("config.json");
  FULLBORE_REQUIRE(config_file, checkpoint.folder().string(), " has no config.json.");
  const std::string source = small_file_path(checkpoint.folder(), config_file.key()).string();
  const Json json = parse_json(config_file.mapped(), source);
  const HfConfig config(json, source);
  const at::ScalarType type = dtype ? *dtype : training_dtype(json, source);

  const nn::Model model = make_decoder(config.decoder());
  write_hf_folder(
      folder, config, hf_tensors(nn::parameters_of(model), config.naming()), type,
      [&](const Parameter& parameter) { return read_weight(checkpoint, parameter.spec(), type); });
  for (const auto& [name, contents] : files) write_text(folder / name, contents);
}

}  // namespace fullbore
