#include "fullbore/comm/segment.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <filesystem>
#include <random>

#include "fullbore/base/arithmetic.h"
#include "fullbore/base/error.h"
#include "fullbore/comm/peer_error.h"

namespace fullbore {
namespace {

using Clock = std::chrono::steady_clock;

// A dead or frozen process wakes nobody, so a sleeper looks after its peers this often.
constexpr std::chrono::milliseconds kPatrolInterval(50);
constexpr int64_t kPageBytes = 4096;

// Returns when the word is no longer `seen`, after kPatrolInterval, or for no reason.
void sleep_on(std::atomic<uint32_t>& word, uint32_t seen) {
  const timespec interval{.tv_nsec = std::chrono::nanoseconds(kPatrolInterval).count()};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, seen, &interval, nullptr, 0);
}

void wake_sleepers(std::atomic<uint32_t>& word) {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// kill(process, 0) would take a zombie for alive. The state follows the name, which ends at the last
// parenthesis.
bool has_died(pid_t process) {
  const std::string path = cat("/proc/", process, "/stat");
  const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 128> start{};
  if (!file || ::read(file.get(), start.data(), start.size()) < 0) return errno == ENOENT || errno == ESRCH;
  const std::string_view line(start.data(), start.size());
  return line.substr(line.rfind(')') + 1).starts_with(" Z");
}

[[noreturn]] void fail(const char* action) {
  const std::string cause = system_message();
  throw RunError(cat("Cannot ", action, " shared memory: ", cause, ". Try --transport gloo."));
}

}  // namespace

// The segment is a header, a seat for each member, and the payload.
struct alignas(64) Segment::Header {
  struct alignas(8) Cause {
    int32_t culprit;
    int32_t fate;  // Zero while the group is whole.
  };

  std::atomic<Cause> cause;
  static_assert(std::atomic<Cause>::is_always_lock_free, "A lock would not be shared between processes.");
};

struct alignas(64) Segment::Seat {
  std::atomic<uint32_t> bell;  // A futex, which changes whenever the member should look again.
  std::atomic<bool> asleep;
  std::atomic<bool> left;
  std::atomic<pid_t> process;  // Zero until the member has joined.
};

// An address is a path and what it must lead to. The random name tells this file from whatever the path may
// mean on another host, or after its process has ended.
Segment::Segment(const Options& options) : options_(options) {
  std::random_device random;
  const std::string name = cat("fullbore-", std::hex, random(), random());
  file_ = FileDescriptor(::memfd_create(name.c_str(), MFD_CLOEXEC));
  const auto bytes = static_cast<off_t>(payload_offset() + options.payload_bytes);
  if (!file_ || ::fchmod(file_.get(), 0600) != 0 || ::ftruncate(file_.get(), bytes) != 0) fail("make");
  address_ = cat("/proc/", ::getpid(), "/fd/", file_.get(), " /memfd:", name);
  map();
}

Segment::Segment(const Options& options, const std::string& address) : options_(options) {
  const size_t space = address.find(' ');
  const std::string path = address.substr(0, space);
  std::error_code ignored;
  if (!std::filesystem::read_symlink(path, ignored).string().starts_with(address.substr(space + 1))) {
    throw PeerError(
        0,
        "has ended, or its shared memory is out of reach. Ranks on other hosts, in other containers "
        "or of other users need --transport gloo");
  }
  file_ = FileDescriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  struct stat status{};
  if (!file_ || ::fstat(file_.get(), &status) != 0) fail("open");
  if (static_cast<size_t>(status.st_size) != payload_offset() + options.payload_bytes) {
    throw PeerError(0, cat("made its group for another number of ranks than ", options.members));
  }
  map();
}

Segment::~Segment() {
  seat(member()).left = true;
  wake_others();
  ::munmap(start_, payload_offset() + options_.payload_bytes);
}

void Segment::map() {
  void* start = ::mmap(nullptr, payload_offset() + options_.payload_bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                       file_.get(), 0);
  if (start == MAP_FAILED) fail("map");
  start_ = static_cast<std::byte*>(start);
}

void Segment::join() {
  seat(member()).process = ::getpid();
  wake_others();
  wait([&](int other) { return seat(other).process == 0; });
  file_ = FileDescriptor();
}

Segment::Header& Segment::header() const { return *reinterpret_cast<Header*>(start_); }

Segment::Seat& Segment::seat(int member) const {
  return reinterpret_cast<Seat*>(start_ + sizeof(Header))[member];
}

size_t Segment::payload_offset() const {
  return round_up(static_cast<int64_t>(sizeof(Header) + members() * sizeof(Seat)), kPageBytes);
}

std::byte* Segment::payload() const { return start_ + payload_offset(); }

void Segment::wait(const std::function<bool(int)>& awaited) {
  Seat& own = seat(member());
  const Clock::time_point start = Clock::now();
  Clock::time_point next_patrol = start + kPatrolInterval;
  for (int first = 0;;) {
    // Both are read before the condition. So no wake-up is lost, and a member that did its part and then
    // broke the group fails nobody who waited only for that part.
    const uint32_t bell = own.bell;
    const bool broken = header().cause.load().fate != 0;
    while (first < members() && !awaited(first)) ++first;
    if (first == members()) return;
    if (broken) {
      interrupted_ = true;
      throw_cause();
    }
    if (const Clock::time_point now = Clock::now(); now >= next_patrol || seat(first).left) {
      const auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(now - start);
      for (int other = first; other < members(); ++other) inspect(other, awaited, waited >= options_.timeout);
      next_patrol = now + kPatrolInterval;
    }
    own.asleep = true;
    sleep_on(own.bell, bell);
    own.asleep = false;
  }
}

void Segment::inspect(int member, const std::function<bool(int)>& awaited, bool overdue) const {
  if (!awaited(member)) return;
  const pid_t process = seat(member).process;
  const bool died = process != 0 && has_died(process);
  const bool left = seat(member).left;
  // It may have done its part just before it went.
  if ((left || died || overdue) && awaited(member)) {
    break_group(member, left ? Fate::kLeft : died ? Fate::kDied : Fate::kSilent);
  }
}

void Segment::wake(int member) const {
  Seat& other = seat(member);
  ++other.bell;
  if (other.asleep) wake_sleepers(other.bell);
}

void Segment::wake_others() const {
  for (int other = 0; other < members(); ++other) {
    if (other != member()) wake(other);
  }
}

void Segment::break_group(int culprit, Fate fate) const {
  Header::Cause whole{};
  header().cause.compare_exchange_strong(whole, {culprit, static_cast<int32_t>(fate)});
  wake(member());
  wake_others();
}

void Segment::reject(int member, const std::string& did) {
  break_group(member, Fate::kMismatched);
  interrupted_ = true;
  throw PeerError(member, did);
}

void Segment::check_usable() const {
  if (interrupted_) throw_cause();
}

void Segment::throw_cause() const {
  const auto [culprit, fate] = header().cause.load();
  switch (static_cast<Fate>(fate)) {
    case Fate::kDied:
      throw PeerError(culprit, cat("(process ", seat(culprit).process.load(), ") has died"));
    case Fate::kLeft:
      throw PeerError(culprit, "has left the group");
    case Fate::kSilent:
      throw PeerError(culprit, cat("did not answer within ",
                                   std::chrono::duration<double>(options_.timeout).count(), " s"));
    case Fate::kMismatched:
      throw PeerError(culprit, "made a call that does not match its peer's");
    case Fate::kAborted:
      break;
  }
  throw PeerError(culprit, "aborted the group");
}

}  // namespace fullbore
