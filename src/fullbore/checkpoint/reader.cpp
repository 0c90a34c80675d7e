#include "fullbore/checkpoint/reader.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "fullbore/base/arithmetic.h"
#include "fullbore/checkpoint/checksum.h"
#include "fullbore/checkpoint/folders.h"
#include "fullbore/kernels/moments.h"

namespace fullbore {
namespace {

using kernels::kTile;

// For `count` elements and the zeros that fill their last tile.
at::Tensor whole_tiles(int64_t count, at::ScalarType type) {
  at::Tensor tiles = at::empty({round_up(count, kTile)}, type);
  tiles.slice(0, count).zero_();
  return tiles;
}

// Copies what two regions have in common. An entry of the tensors stands for `span` elements.
void copy_common(const Region& wanted, const at::Tensor& target, const Region& saved,
                 const at::Tensor& source, int64_t span = 1) {
  const int64_t width = target.element_size();
  std::byte* to = bytes_of(target).data();
  const std::byte* from = bytes_of(source).data();
  for_each_overlap(wanted, saved, [&](const Overlap& overlap) {
    std::memcpy(to + overlap.in_one / span * width, from + overlap.in_other / span * width,
                ceil_div(overlap.count, span) * width);
  });
}

}  // namespace

CheckpointReader::CheckpointReader(std::filesystem::path folder)
    : folder_(std::move(folder)),
      manifest_(read_manifest(folder_)),
      atlas_(manifest_.parts, manifest_path(folder_).string()) {}

std::map<std::string, std::string> CheckpointReader::files() const {
  return expecting_damage([&] {
    std::map<std::string, std::string> files;
    for (const auto& [name, expected] : manifest_.files) {
      const std::filesystem::path path = small_file_path(folder_, name);
      compare_checksums(checksum(files[name] = read_start(path)), expected, path.string());
    }
    return files;
  });
}

PlainState CheckpointReader::read(const Region& region, at::ScalarType moments) {
  Places places = atlas_.find(region);
  PlainState state{.master = whole_tiles(region.count, at::kFloat)};
  for (const Atlas::Place& place : places)
    copy_common(region, state.master, place.saved->region, read_field(place, Field::Master));
  if (region.frozen) return state;

  std::erase_if(places, [](const Atlas::Place& place) { return place.saved->region.frozen; });
  state.first = read_moment(region, places, Field::First, moments);
  state.second = read_moment(region, places, Field::Second, moments);
  return state;
}

kernels::Moment CheckpointReader::read_moment(const Region& region, const Places& places, Field field,
                                              at::ScalarType type) {
  const Field scales = field == Field::First ? Field::FirstScales : Field::SecondScales;
  const int squarings = field == Field::First ? kernels::kFirstSquarings : kernels::kSecondSquarings;
  const auto has_our_tiles = [&](const Atlas::Place& place) {
    return in_same_slice(region, place.saved->region);
  };
  const bool coded = manifest_.moments == at::kByte;
  const bool as_saved = type == manifest_.moments && (!coded || std::ranges::all_of(places, has_our_tiles));

  kernels::Moment moment{whole_tiles(region.count, as_saved ? type : at::kFloat).zero_()};
  if (as_saved && coded) moment.scales = at::empty({ceil_div(region.count, kTile)}, at::kFloat).zero_();
  for (const Atlas::Place& place : places) {
    const Region& saved = place.saved->region;
    const kernels::Moment piece{read_field(place, field), coded ? read_field(place, scales) : at::Tensor()};
    copy_common(region, moment.values, saved,
                as_saved ? piece.values : kernels::decode_moment(piece, squarings));
    if (moment.scales.defined()) copy_common(region, moment.scales, saved, piece.scales, kTile);
  }
  return as_saved ? moment : kernels::encode_moment(moment.values, squarings, type);
}

at::Tensor CheckpointReader::read_field(const Atlas::Place& place, Field field) {
  const Region& region = place.saved->region;
  const TensorInfo info = tensor_of(place.index, region, field, manifest_.moments);
  const std::filesystem::path path = part_path(folder_, place.part);
  return expecting_damage([&] {
    const int64_t offset = offsets_in(place.part).at(info.name);
    at::Tensor tensor = whole_tiles(info.shape[0], info.type);
    const std::span<std::byte> bytes = bytes_of(tensor).first(info.bytes());
    InputFile(path).read(offset, bytes);
    compare_checksums(checksum(bytes), place.saved->checksums.at(field),
                      cat(path.string(), ": tensor ", info.name, ", of ", region.name, ","));
    return tensor;
  });
}

const std::map<std::string, int64_t>& CheckpointReader::offsets_in(size_t part) {
  if (const auto known = offsets_.find(part); known != offsets_.end()) return known->second;
  const std::filesystem::path path = part_path(folder_, part);
  const auto& [expected, regions] = manifest_.parts[part];
  compare_checksums(header_checksum(path), expected, "The header of " + path.string());

  const SafetensorsFile file(path);
  std::map<std::string, int64_t> offsets;
  for (size_t index = 0; index < regions.size(); ++index) {
    for (const Field field : fields_of(regions[index].region, manifest_.moments)) {
      const TensorInfo info = tensor_of(index, regions[index].region, field, manifest_.moments);
      const auto found = file.tensors().find(info.name);
      FULLBORE_REQUIRE(found != file.tensors().end() && found->second == info, path.string(),
                       " does not hold the tensor ", info.name, " that the manifest describes.");
      offsets[info.name] = file.offset_of(info.name);
    }
  }
  return offsets_[part] = std::move(offsets);
}

std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& root, const Team& team) {
  const auto notes = team.run([&] { return team.rank() == 0 ? Json(committed_steps(root)).dump() : ""; });
  return checkpoint_folders(root, Json::parse(notes.front()).get<std::vector<int64_t>>());
}

std::vector<std::string> load_first_whole(const std::vector<std::filesystem::path>& folders, const Team& team,
                                          const std::function<void(CheckpointReader&)>& load) {
  std::vector<std::string> warnings;
  std::vector<std::string> causes;
  for (const std::filesystem::path& folder : folders) {
    const std::vector<std::string> damage = team.run([&]() -> std::string {
      try {
        CheckpointReader reader(folder);
        load(reader);
        return "";
      } catch (const DamagedCheckpoint& error) {
        return error.what();
      }
    });
    const auto cause = std::ranges::find_if_not(damage, &std::string::empty);
    if (cause == damage.end()) return warnings;
    causes.push_back(*cause);
    warnings.push_back(cat("The checkpoint ", folder.filename().string(),
                           " is damaged, so an earlier one is used. ", *cause));
  }
  throw UserError(cat("No checkpoint is whole. ", join(causes, " ")));
}

}  // namespace fullbore
