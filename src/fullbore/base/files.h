#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

// An input that is missing or unreadable is a UserError, and so is a place that cannot take an output. A
// write that fails, as on a full disk, is a RunError. Each names the file and the cause.
namespace fullbore {

std::string read_text(const std::filesystem::path& path);

// Replaces the file at once or not at all. A device or a pipe is simply written to.
void write_text(const std::filesystem::path& path, std::string_view text);

// Returns when what has been written to the file is on disk.
void sync_file(const std::filesystem::path& path);
// The same for the names in a folder. Some file systems cannot do that, which is no failure.
void sync_folder(const std::filesystem::path& path);

// What errno says.
std::string system_message();

class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

// A regular file that any number of threads read at once.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  const FileDescriptor& descriptor() const { return descriptor_; }
  int64_t size() const { return size_; }

  // Fills all of `bytes`.
  void read(int64_t offset, std::span<std::byte> bytes) const;

 private:
  std::filesystem::path path_;
  FileDescriptor descriptor_;
  int64_t size_ = 0;
};

// A file that appears under its name, whole and on disk, at commit(). Without that it leaves nothing behind.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(int64_t offset, std::span<const std::byte> bytes);
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path draft_;
  FileDescriptor descriptor_;
};

// A whole file, mapped for reading.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  MappedFile& operator=(MappedFile&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }

  // Takes a part of bytes() out of this process's resident set. It can still be read.
  void evict(std::span<const std::byte> part) const;

 private:
  std::span<std::byte> bytes_;
};

}  // namespace fullbore
