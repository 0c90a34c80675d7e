#include "fullbore/checkpoint/writer.h"

#include <chrono>
#include <memory>
#include <utility>

#include "fullbore/base/files.h"
#include "fullbore/base/run_files.h"
#include "fullbore/checkpoint/atlas.h"
#include "fullbore/checkpoint/backlog.h"
#include "fullbore/checkpoint/checksum.h"
#include "fullbore/checkpoint/folders.h"
#include "fullbore/checkpoint/manifest.h"

namespace fullbore {
namespace {

const at::Tensor& field_in(const PlainState& state, Field field) {
  switch (field) {
    case Field::First:
      return state.first.values;
    case Field::Second:
      return state.second.values;
    case Field::FirstScales:
      return state.first.scales;
    case Field::SecondScales:
      return state.second.scales;
    default:
      return state.master;
  }
}

void start_afresh(const std::filesystem::path& folder) {
  if (!remove_checkpoint(folder)) throw RunError(cat("Cannot remove the earlier ", folder.string(), "."));
  make_folder(folder);
}

void check_visible(const std::filesystem::path& path, const Part& part) {
  if (!std::filesystem::exists(path)) {
    throw RunError(cat("Rank 0 cannot see ", path.string(),
                       ", which another rank wrote. --out must be on a file system that all hosts share."));
  }
  compare_checksums(header_checksum(path), part.header_checksum, "The header of " + path.string());
}

}  // namespace

struct CheckpointWriter::Save {
  Save(int64_t step, std::filesystem::path folder, int64_t most_waiting_bytes)
      : step(step), folder(std::move(folder)), backlog(most_waiting_bytes) {}

  int64_t step;
  std::filesystem::path folder;
  Backlog backlog;
  Json run;
  SmallFiles files;
  std::vector<Region> regions;
};

CheckpointWriter::CheckpointWriter(std::filesystem::path root, Team team, WriterOptions options)
    : root_(std::move(root)), team_(std::move(team)), options_(std::move(options)) {}

void CheckpointWriter::save(int64_t step, Json run, SmallFiles files, const std::vector<Region>& regions,
                            const std::function<PlainState(const Region&)>& fetch) {
  finish();
  const auto save = std::make_shared<Save>(step, checkpoint_folder(root_, step), options_.most_waiting_bytes);
  save->run = std::move(run);
  save->files = std::move(files);
  save->regions = regions;
  failure_ = std::async(std::launch::async, [this, save] { return write(*save); });
  try {
    for (const Region& region : regions) save->backlog.push(fetch(region));
  } catch (...) {
    save->backlog.close();
    throw;
  }
}

void CheckpointWriter::finish() {
  if (!failure_.valid()) return;
  if (const std::exception_ptr error = std::exchange(failure_, {}).get()) std::rethrow_exception(error);
}

bool CheckpointWriter::failed() const {
  return failure_.valid() && failure_.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
         failure_.get() != nullptr;
}

// When the group itself fails, nothing is removed: rank 0 may have committed.
std::exception_ptr CheckpointWriter::write(Save& save) {
  try {
    const std::exception_ptr error = write_and_commit(save);
    if (!error) return nullptr;
    save.backlog.close();
    team_.run([&] {
      if (team_.rank() == 0) remove_checkpoint(save.folder);
      return "";
    });
    remove_checkpoint(save.folder);  // For a host that does not share rank 0's.
    std::rethrow_exception(error);
  } catch (const std::exception& error) {
    save.backlog.close();
    return std::make_exception_ptr(
        RunError(cat("The checkpoint of step ", save.step, " failed. ", error.what())));
  }
}

std::exception_ptr CheckpointWriter::write_and_commit(Save& save) {
  const auto on_rank_zero = [&](const auto& work) {
    return team_.attempt([&] {
      if (team_.rank() == 0) work();
      return "";
    });
  };
  if (const Team::Outcome started = on_rank_zero([&] { start_afresh(save.folder); }); started.error)
    return started.error;
  const Team::Outcome parts = team_.attempt([&] { return write_part(save); });
  if (parts.error) return parts.error;
  const Team::Outcome committed = on_rank_zero([&] { commit(save, parts.notes); });
  if (committed.error) return committed.error;
  // An old checkpoint that cannot be removed is no reason to stop, and the next save tries again.
  on_rank_zero([&] { prune(save.step); });
  return nullptr;
}

// Returns the part's entry in the manifest.
std::string CheckpointWriter::write_part(Save& save) const {
  Part part;
  std::vector<TensorInfo> tensors;
  std::vector<std::pair<size_t, Field>> sources;
  for (const Region& region : save.regions) {
    for (const Field field : fields_of(region, options_.moments)) {
      tensors.push_back(tensor_of(part.regions.size(), region, field, options_.moments));
      sources.emplace_back(part.regions.size(), field);
    }
    part.regions.push_back({region});
  }

  make_folder(save.folder);
  const std::filesystem::path path = part_path(save.folder, team_.rank());
  PlainState state;
  auto next = sources.begin();
  write_safetensors(path, tensors, [&](const TensorInfo& info) {
    const auto [index, field] = *next++;
    if (field == Field::Master) state = save.backlog.pop();
    at::Tensor unpadded = field_in(state, field).narrow(0, 0, info.shape[0]).contiguous();
    part.regions[index].checksums[field] = checksum(bytes_of(unpadded));
    return unpadded;
  });
  part.header_checksum = header_checksum(path);
  return Json(part).dump();
}

void CheckpointWriter::commit(const Save& save, const std::vector<std::string>& parts) const {
  Manifest manifest{.step = save.step, .moments = options_.moments, .run = save.run};
  for (size_t rank = 0; rank < parts.size(); ++rank)
    check_visible(part_path(save.folder, rank),
                  manifest.parts.emplace_back(Json::parse(parts[rank]).get<Part>()));
  // A checkpoint that could not be read must not push out one that can.
  const Atlas complete(manifest.parts, save.folder.string());

  for (const auto& [name, contents] : save.files) {
    const std::filesystem::path path = small_file_path(save.folder, name);
    make_folder(path.parent_path());
    write_text(path, contents);
    manifest.files[name] = checksum(contents);
  }
  if (options_.before_commit) options_.before_commit();
  for (const std::filesystem::path& folder : {save.folder, root_, root_.parent_path()}) sync_folder(folder);
  write_manifest(save.folder, manifest);
}

void CheckpointWriter::prune(int64_t newest) {
  written_.insert(newest);
  std::set<int64_t> kept;
  for (const int64_t step : committed_steps(root_)) {
    const bool trusted = step <= newest && (step <= options_.resumed_from || written_.contains(step));
    if (trusted && std::ssize(kept) < options_.keep) kept.insert(step);
  }
  for (const int64_t step : started_steps(root_)) {
    if (!kept.contains(step)) remove_checkpoint(checkpoint_folder(root_, step));
  }
}

}  // namespace fullbore
