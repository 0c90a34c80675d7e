#pragma once

#include <filesystem>
#include <fstream>
#include <functional>
#include <string_view>

namespace fullbore {

// With its parents. It may exist already.
void make_folder(const std::filesystem::path& path);

// A file that grows by a line at a time, which others can read as soon as it is added.
class LogFile {
 public:
  // Of the lines that the file has, it keeps those before the first that is torn or that `keep` rejects.
  explicit LogFile(std::filesystem::path path, const std::function<bool(std::string_view)>& keep = nullptr);

  void add(std::string_view line);

 private:
  std::filesystem::path path_;
  std::ofstream stream_;
};

}  // namespace fullbore
