#include "fullbore/base/run_files.h"

#include "fullbore/base/error.h"
#include "fullbore/base/files.h"

namespace fullbore {

void make_folder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  FULLBORE_REQUIRE(!error, "Cannot create the folder ", path.string(), ": ", error.message(), ".");
}

LogFile::LogFile(std::filesystem::path path) : path_(std::move(path)), stream_(path_) {
  FULLBORE_REQUIRE(stream_, "Cannot create ", path_.string(), ": ", system_message(), ".");
}

void LogFile::add(std::string_view line) {
  stream_ << line << '\n' << std::flush;
  if (!stream_) throw RunError(cat("Cannot write to ", path_.string(), ": ", system_message(), "."));
}

}  // namespace fullbore
