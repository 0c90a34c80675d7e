#pragma once

#include <filesystem>
#include <fstream>
#include <string_view>

namespace fullbore {

// With its parents. It may exist already.
void make_folder(const std::filesystem::path& path);

// A file that grows by a line at a time, which others can read as soon as it is added.
class LogFile {
 public:
  explicit LogFile(std::filesystem::path path);

  void add(std::string_view line);

 private:
  std::filesystem::path path_;
  std::ofstream stream_;
};

}  // namespace fullbore
