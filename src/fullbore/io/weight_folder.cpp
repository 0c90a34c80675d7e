#include "fullbore/io/weight_folder.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <set>
#include <span>

#include "fullbore/base/error.h"
#include "fullbore/base/files.h"
#include "fullbore/base/json.h"

namespace fullbore {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

// Links that lead nowhere are listed too, so that a broken cache is an error and not a model without weights.
std::set<std::string> file_names(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  FULLBORE_REQUIRE(!error, "Cannot read the folder ", folder.string(), ": ", error.message(), ".");
  std::set<std::string> names;
  for (const fs::directory_entry& entry : entries) names.insert(entry.path().filename().string());
  return names;
}

bool is_other_format(const std::string& name) {
  constexpr std::array kEndings{".pt", ".pth",     ".ckpt", ".pkl",
                                ".h5", ".msgpack", ".gguf", ".bin.index.json"};
  // Token files and a trainer's arguments end in .bin as well.
  return (name.ends_with(".bin") && name.find("model") != std::string::npos) ||
         std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

// Judged by the name and not by where it leads, since the hub's cache links each file to a blob elsewhere.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::ranges::count(path, fs::path("..")) == 0;
}

std::vector<std::span<const TensorInfo>> split(std::span<const TensorInfo> tensors, int64_t max_shard_bytes) {
  std::vector<std::span<const TensorInfo>> shards;
  size_t first = 0;
  int64_t bytes = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (i > first && bytes + tensors[i].bytes() > max_shard_bytes) {
      shards.push_back(tensors.subspan(first, i - first));
      first = i;
      bytes = 0;
    }
    bytes += tensors[i].bytes();
  }
  shards.push_back(tensors.subspan(first));
  return shards;
}

std::string shard_name(size_t index, size_t count) {
  return cat(std::setfill('0'), "model-", std::setw(5), index + 1, "-of-", std::setw(5), count,
             ".safetensors");
}

bool is_shard_name(const std::string& name) {
  return name.starts_with("model-") && name.find("-of-") != std::string::npos &&
         name.ends_with(".safetensors");
}

void remove_file(const fs::path& path) {
  std::error_code error;
  fs::remove(path, error);
  if (error) throw RunError(cat("Cannot remove ", path.string(), ": ", error.message(), "."));
}

// Returns the names of the files. The index goes first and comes last, so it never covers a mix of old and
// new.
std::set<std::string> write_shards(const fs::path& folder,
                                   const std::vector<std::span<const TensorInfo>>& shards,
                                   const FetchTensor& fetch) {
  remove_file(folder / kIndexFile);
  std::set<std::string> written{kIndexFile};
  Json index;
  int64_t total_bytes = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = shard_name(i, shards.size());
    for (const TensorInfo& info : shards[i]) {
      FULLBORE_ASSERT(!index["weight_map"].contains(info.name), "The name ", info.name, " is taken");
      index["weight_map"][info.name] = name;
      total_bytes += info.bytes();
    }
    write_safetensors(folder / name, shards[i], fetch);
    written.insert(name);
  }
  index["metadata"]["total_size"] = total_bytes;
  write_text(folder / kIndexFile, index.dump(2) + "\n");
  return written;
}

}  // namespace

bool WeightFolder::has_weights(const fs::path& folder) {
  const std::set<std::string> names = file_names(folder);
  if (names.contains(kSingleFile) || names.contains(kIndexFile)) return true;
  for (const std::string& name : names) {
    FULLBORE_REQUIRE(!name.ends_with(".safetensors"), folder.string(), " has ", name, " but neither ",
                     kSingleFile, " nor ", kIndexFile,
                     ". Add the index, or remove the file to start from random weights.");
  }
  for (const std::string& name : names) {
    FULLBORE_REQUIRE(
        !is_other_format(name), folder.string(), " has its weights in ", name,
        ", and Fullbore reads only safetensors. Convert them with save_pretrained() of transformers, "
        "or remove the file to start from random weights.");
  }
  return false;
}

WeightFolder::WeightFolder(const fs::path& folder) : folder_(folder) {
  FULLBORE_REQUIRE(has_weights(folder), folder.string(), " has neither ", kSingleFile, " nor ", kIndexFile,
                   ".");
  // Where a folder has both, transformers takes the single file too.
  if (file_names(folder).contains(kSingleFile)) {
    add_unclaimed_tensors(std::make_shared<SafetensorsFile>(folder / kSingleFile));
  } else {
    add_indexed_shards();
  }
}

void WeightFolder::add_indexed_shards() {
  const std::string source = (folder_ / kIndexFile).string();
  const Json index = read_json(source);
  const auto weight_map = index.find("weight_map");
  FULLBORE_REQUIRE(weight_map != index.end() && weight_map->is_object() && !weight_map->empty(), source,
                   " needs a \"weight_map\" from tensors to files.");
  std::map<std::string, Shard> shards;
  for (const auto& [name, file] : weight_map->get_ref<const Json::object_t&>()) {
    FULLBORE_REQUIRE(file.is_string() && stays_inside(file.get<std::string>()), source, " puts ", name,
                     " in ", file.dump(), ", which is not a file inside the folder.");
    Shard& shard = shards[file.get<std::string>()];
    if (!shard) shard = std::make_shared<SafetensorsFile>(folder_ / file.get<std::string>());
    FULLBORE_REQUIRE(shard->tensors().contains(name), source, " puts ", name, " in ", file.dump(),
                     ", which has no such tensor.");
    tensors_.emplace(name, shard->tensors().at(name));
    homes_.emplace(name, shard);
  }
  // Tensors that the index leaves out are shown, for the model to use or refuse.
  for (const auto& [file, shard] : shards) add_unclaimed_tensors(shard);
}

void WeightFolder::add_unclaimed_tensors(const Shard& shard) {
  for (const auto& [name, info] : shard->tensors()) {
    tensors_.emplace(name, info);
    homes_.emplace(name, shard);
  }
}

at::Tensor WeightFolder::read(const std::string& name, std::optional<RowRange> rows) const {
  const auto home = homes_.find(name);
  FULLBORE_REQUIRE(home != homes_.end(), "The weights in ", folder_.string(), " have no tensor ", name, ".");
  return home->second->read(name, rows);
}

void write_weight_folder(const fs::path& folder, const std::vector<TensorInfo>& tensors,
                         const FetchTensor& fetch, int64_t max_shard_bytes) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw RunError(cat("Cannot make the folder ", folder.string(), ": ", error.message(), "."));

  const auto shards = split(tensors, max_shard_bytes);
  std::set<std::string> written{kSingleFile};
  if (shards.size() == 1) {
    write_safetensors(folder / kSingleFile, tensors, fetch);
  } else {
    written = write_shards(folder, shards, fetch);
  }
  for (const std::string& name : file_names(folder)) {
    const bool holds_weights = name == kSingleFile || name == kIndexFile || is_shard_name(name);
    if (holds_weights && !written.contains(name)) remove_file(folder / name);
  }
}

}  // namespace fullbore
