#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <thread>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "fullbore/base/error.h"
#include "fullbore/comm/backend.h"
#include "fullbore/comm/segment.h"
#include "fullbore/comm/shared_memory.h"
#include "support/errors.h"
#include "support/files.h"
#include "support/process.h"

namespace fullbore {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using testing::ChildProcess;

// Long enough that a test which passes has not waited for it.
constexpr std::chrono::milliseconds kForever = 24h;

at::Tensor view_of(std::vector<int>& values) {
  return at::from_blob(values.data(), {std::ssize(values)}, at::kInt);
}

std::vector<int> counting(size_t count, int first) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

// The lines of /proc/self/maps that show our shared memory.
std::vector<std::string> mapped_segments() {
  std::vector<std::string> lines;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:fullbore") != std::string::npos) lines.push_back(line);
  }
  return lines;
}

// Whether this process holds a file of ours open or mapped, or /dev/shm has one.
bool leaves_a_trace() {
  const auto is_ours = [](const fs::directory_entry& entry) {
    std::error_code not_a_link;
    const std::string name = entry.path().filename() / fs::read_symlink(entry, not_a_link);
    return name.starts_with("/memfd:fullbore") || name.starts_with("fullbore");
  };
  return !mapped_segments().empty() ||
         std::ranges::any_of(fs::directory_iterator("/proc/self/fd"), is_ours) ||
         std::ranges::any_of(fs::directory_iterator("/dev/shm"), is_ours);
}

class Processes : public ::testing::Test {
 protected:
  c10::intrusive_ptr<c10d::Backend> backend(int rank, int size,
                                            std::chrono::milliseconds timeout = kForever) const {
    return connect_shared_memory(c10::make_intrusive<c10d::FileStore>(folder / "store", -1), rank, size,
                                 timeout);
  }

  Group connect(int rank, int size, std::chrono::milliseconds timeout = kForever) const {
    return make_group(backend(rank, size, timeout), at::kCPU);
  }

  // Joins, and then does nothing until it is killed.
  ChildProcess idler(int rank, int size) const {
    return ChildProcess([&] {
      const Group group = connect(rank, size);
      std::this_thread::sleep_for(kForever);
    });
  }

  void TearDown() override { EXPECT_FALSE(leaves_a_trace()); }

  testing::TempFolder folder;
};

TEST_F(Processes, MessagesFarLargerThanTheRingsArriveWhole) {
  constexpr size_t kCount = 10'000'001;
  const auto rank_body = [&](int rank) {
    const Group group = connect(rank, 2);
    std::vector<int> values = counting(kCount, 7 * rank);
    rank == 1 ? group.send(view_of(values), 0) : group.receive(view_of(values), 1);
    group.all_reduce(view_of(values));
    EXPECT_LT(testing::status_bytes("RssShmem"), 10 << 20);
    EXPECT_TRUE(std::ranges::all_of(values, [next = 7](int value) mutable { return value == 2 * next++; }));
  };
  ChildProcess peer([&] { rank_body(1); });
  rank_body(0);
  EXPECT_TRUE(peer.succeeded());
}

TEST_F(Processes, TheBackEndGathersIntoAList) {
  const auto rank_body = [&](int rank) {
    std::vector inputs{at::tensor({rank, 5})};
    std::vector<std::vector<at::Tensor>> outputs{{at::empty_like(inputs[0]), at::empty_like(inputs[0])}};
    backend(rank, 2)->allgather(outputs, inputs)->wait();
    EXPECT_TRUE(at::cat(outputs[0]).equal(at::tensor({0, 5, 1, 5})));
  };
  ChildProcess peer([&] { rank_body(0); });
  rank_body(1);
  EXPECT_TRUE(peer.succeeded());
}

TEST_F(Processes, EveryRankNamesAKilledPeerThoughAnotherIsLate) {
  const ChildProcess late = idler(1, 4);
  const ChildProcess victim = idler(2, 4);
  const std::string message = cat("rank 2 (process ", victim.id(), ") has died");
  ChildProcess witness([&] { EXPECT_ERROR(RunError, connect(3, 4).receive(at::empty({1}), 1), message); });
  const Group group = connect(0, 4);
  victim.signal(SIGKILL);  // It stays a zombie, as under a parent that is busy.
  EXPECT_ERROR(RunError, group.barrier(), message);
  EXPECT_TRUE(witness.succeeded());
}

TEST_F(Processes, TheMakerOfTheMemoryMayDieToo) {
  ChildProcess victim = idler(0, 2);
  const Group group = connect(1, 2);
  victim.signal(SIGKILL);
  EXPECT_FALSE(victim.succeeded());
  EXPECT_ERROR(RunError, group.send(at::empty({1 << 22}), 0), "has died");
}

TEST_F(Processes, WhatAPeerSentOutlivesItAndItsLeavingIsNamed) {
  ChildProcess peer([&] { connect(1, 2).send(at::tensor({42}), 0); });
  const Group group = connect(0, 2);
  EXPECT_TRUE(peer.succeeded());
  const at::Tensor value = at::tensor({0});
  group.receive(value, 1);
  EXPECT_EQ(value.item<int>(), 42);
  EXPECT_ERROR(RunError, group.receive(value, 1), "rank 1 has left");
}

TEST_F(Processes, AFrozenPeerIsNamedAtTheTimeout) {
  const ChildProcess peer = idler(0, 2);
  const Group group = connect(1, 2, 1500ms);
  peer.signal(SIGSTOP);
  EXPECT_ERROR(RunError, group.all_reduce(at::ones({3})), "rank 0 did not answer within 1.5 s");
}

TEST_F(Processes, AConnectNamesWhoIsMissing) {
  EXPECT_ERROR(RunError, connect(1, 2, 20ms), "rank 0 did not answer");
  EXPECT_ERROR(RunError, connect(0, 2, 20ms), "rank 1 did not answer");
  // The store now holds the address of memory that is gone.
  EXPECT_ERROR(RunError, connect(1, 2), "rank 0 has ended");
}

TEST_F(Processes, TheMemoryIsPrivateAndHasNoName) {
  const Segment segment({.member = 0, .members = 2, .payload_bytes = 1, .timeout = kForever});
  const fs::path path = segment.address().substr(0, segment.address().find(' '));
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(fs::hard_link_count(path), 0U);
  EXPECT_EQ(mapped_segments().size(), 1U);
}

}  // namespace
}  // namespace fullbore
