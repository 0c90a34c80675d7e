#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// Where checkpoints and their files lie. The *root* is the folder that holds a run's checkpoints.
namespace fullbore {

std::filesystem::path checkpoint_root(const std::filesystem::path& out);
std::filesystem::path checkpoint_folder(const std::filesystem::path& root, int64_t step);
std::vector<std::filesystem::path> checkpoint_folders(const std::filesystem::path& root,
                                                      const std::vector<int64_t>& steps);

std::filesystem::path manifest_path(const std::filesystem::path& folder);
std::filesystem::path part_path(const std::filesystem::path& folder, size_t rank);
// Refuses a name that would lead anywhere else.
std::filesystem::path small_file_path(const std::filesystem::path& folder, const std::string& name);

// The steps that have a folder, and those whose folder has a manifest. The newest comes first.
std::vector<int64_t> started_steps(const std::filesystem::path& root);
std::vector<int64_t> committed_steps(const std::filesystem::path& root);

// The checkpoints that a user may mean by the folder of a run, a root or one checkpoint, newest first. None
// is a UserError.
std::vector<std::filesystem::path> checkpoints_in(const std::filesystem::path& place);

// The manifest goes first, so what an interruption leaves does not count. Nor does what cannot be removed
// after that. Returns whether the folder is gone.
bool remove_checkpoint(const std::filesystem::path& folder);

}  // namespace fullbore
