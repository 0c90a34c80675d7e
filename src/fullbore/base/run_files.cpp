#include "fullbore/base/run_files.h"

#include "fullbore/base/error.h"
#include "fullbore/base/files.h"

namespace fullbore {

void make_folder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  FULLBORE_REQUIRE(!error, "Cannot create the folder ", path.string(), ": ", error.message(), ".");
}

LogFile::LogFile(std::filesystem::path path, const std::function<bool(std::string_view)>& keep)
    : path_(std::move(path)), stream_(path_, keep ? std::ios::app : std::ios::out) {
  FULLBORE_REQUIRE(stream_, "Cannot create ", path_.string(), ": ", system_message(), ".");
  if (!keep) return;
  std::ifstream earlier(path_);
  FULLBORE_REQUIRE(earlier, "Cannot read ", path_.string(), ": ", system_message(), ".");
  size_t kept = 0;
  for (std::string line; std::getline(earlier, line) && !earlier.eof() && keep(line);)
    kept += line.size() + 1;
  std::error_code error;
  std::filesystem::resize_file(path_, kept, error);
  FULLBORE_REQUIRE(!error, "Cannot shorten ", path_.string(), ": ", error.message(), ".");
}

void LogFile::add(std::string_view line) {
  stream_ << line << '\n' << std::flush;
  if (!stream_) throw RunError(cat("Cannot write to ", path_.string(), ": ", system_message(), "."));
}

}  // namespace fullbore
