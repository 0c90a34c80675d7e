#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "fullbore/base/files.h"

namespace fullbore {

// Memory that the *members* of a group share, and their way of waiting for each other. It is an anonymous
// file that member 0 makes and the others open through /proc: only the same user can, it takes no room in
// /dev/shm, and the kernel frees it with its last mapping, however the processes end. Pages start as zeros
// and cost nothing until they are touched.
class Segment {
 public:
  struct Options {
    int member;
    int members;
    size_t payload_bytes;
    std::chrono::milliseconds timeout;
  };

  // Why a member broke the group.
  enum class Fate : uint8_t { kAborted = 1, kDied, kLeft, kSilent, kMismatched };

  // Member 0 makes the segment; the others open it by its address.
  explicit Segment(const Options& options);
  Segment(const Options& options, const std::string& address);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  // Of member 0, until join() returns.
  const std::string& address() const { return address_; }
  // Waits until every member has the segment.
  void join();

  int member() const { return options_.member; }
  int members() const { return options_.members; }
  std::byte* payload() const;

  // Sleeps until `awaited` holds for no member. If it would sleep on a broken group, for a member that is
  // gone, or past the timeout, it breaks the group and throws a PeerError, which names the first cause on
  // every member.
  void wait(const std::function<bool(int member)>& awaited);
  // Has a member look again at what it waits for.
  void wake(int member) const;
  void wake_others() const;

  // Any thread may call it.
  void break_group(int culprit, Fate fate) const;
  // Breaks the group, and throws that the member `did` something else than this one.
  [[noreturn]] void reject(int member, const std::string& did);
  // Throws again if wait() or reject() has thrown, since that call was left half done.
  void check_usable() const;

 private:
  struct Seat;
  struct Header;

  void map();
  Header& header() const;
  Seat& seat(int member) const;
  size_t payload_offset() const;
  void inspect(int member, const std::function<bool(int)>& awaited, bool overdue) const;
  [[noreturn]] void throw_cause() const;

  Options options_;
  FileDescriptor file_;
  std::string address_;
  std::byte* start_ = nullptr;
  bool interrupted_ = false;
};

}  // namespace fullbore
