#include "fullbore/comm/exchange.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "fullbore/base/arithmetic.h"
#include "fullbore/base/error.h"

namespace fullbore {
namespace {

constexpr size_t kRingBytes = 4 << 20;
// A ring is filled and drained this much at a time, so that both ends copy at once.
constexpr size_t kStrideBytes = 512 << 10;
constexpr size_t kSlotBytes = 1 << 20;
constexpr size_t kLineBytes = 64;
constexpr size_t kTileBytes = 1024;
// Below this, a second meeting costs more than it saves to share out the additions.
constexpr size_t kMinBytesToSumInParts = 64 << 10;

enum class Operation : uint8_t { kTransfer, kSum, kGather, kScatter, kBarrier };

// One of the terms may be the sums themselves.
template <class Element, class Sum = Element>
void add_up(std::span<const std::byte* const> terms, std::span<std::byte> sums) {
  constexpr size_t kTile = kTileBytes / sizeof(Element);
  const auto add_tile = [&](size_t offset, auto count) {
    const auto tile_of = [&](const std::byte* term) {
      return reinterpret_cast<const Element*>(term + offset);
    };
    std::array<Sum, kTile> tile;
    std::copy_n(tile_of(terms[0]), size_t{count}, tile.begin());
    for (const std::byte* term : terms.subspan(1)) {
      const Element* next = tile_of(term);
      for (size_t i = 0; i < count; ++i) tile[i] += static_cast<Sum>(next[i]);
    }
    std::copy_n(tile.begin(), size_t{count}, reinterpret_cast<Element*>(sums.data() + offset));
  };
  // Only a loop of fixed length is vectorized at -O2.
  const size_t rest = sums.size() % kTileBytes;
  for (size_t offset = 0; offset < sums.size() - rest; offset += kTileBytes)
    add_tile(offset, std::integral_constant<size_t, kTile>());
  add_tile(sums.size() - rest, rest / sizeof(Element));
}

using Adder = void (*)(std::span<const std::byte* const>, std::span<std::byte>);

// Integers are added without a sign, which gives the same bits and may overflow.
Adder adder_for(c10::ScalarType type) {
  switch (type) {
    case c10::kFloat:
      return add_up<float>;
    case c10::kDouble:
      return add_up<double>;
    case c10::kBFloat16:
      return add_up<c10::BFloat16, float>;
    case c10::kHalf:
      return add_up<c10::Half, float>;
    case c10::kInt:
      return add_up<uint32_t>;
    case c10::kLong:
      return add_up<uint64_t>;
    default:
      throw InternalError(cat("Shared memory cannot sum tensors of type ", type));
  }
}

// Up to `length` bytes from `offset` on, which may lie past the end.
std::span<std::byte> clip(std::span<std::byte> bytes, size_t offset, size_t length) {
  const std::span<std::byte> rest = bytes.subspan(std::min(offset, bytes.size()));
  return rest.first(std::min(length, rest.size()));
}

}  // namespace

// What a member is doing. It goes with the data, since members that disagree would otherwise read garbage.
struct Exchange::Call {
  Operation operation;
  c10::ScalarType type;
  uint64_t bytes;

  bool operator==(const Call&) const = default;

  std::string describe() const {
    if (operation == Operation::kBarrier) return "a barrier";
    constexpr std::array kNames{"a transfer", "a sum", "a gather", "a scattered sum"};
    return cat(kNames[static_cast<size_t>(operation)], " of ", bytes / c10::elementSize(type), " ", type);
  }

  void require_match(const Call& theirs, int member, Segment& segment) const {
    if (theirs != *this)
      segment.reject(member, cat("began ", theirs.describe(), ", which does not match ", describe()));
  }
};

// The counts only grow. Each has one writer, and each writer a cache line.
struct Exchange::Ring {
  alignas(64) std::atomic<uint64_t> bytes_written;
  uint64_t sends;
  alignas(64) std::atomic<uint64_t> bytes_read;
  std::atomic<uint64_t> receives;
  alignas(64) std::array<std::byte, kRingBytes> data;
};

struct Exchange::Desk {
  alignas(64) std::atomic<uint64_t> meetings;
  std::array<Call, 2> calls;
  alignas(64) std::array<std::array<std::byte, kSlotBytes>, 2> slots;
};

// The payload is a desk for each member and a ring for each pair.
size_t Exchange::payload_bytes(int members) { return members * (sizeof(Desk) + members * sizeof(Ring)); }

Exchange::Desk& Exchange::desk(int member) const {
  return reinterpret_cast<Desk*>(segment_.payload())[member];
}

Exchange::Ring& Exchange::ring(int from, int to) const {
  const int members = segment_.members();
  FULLBORE_ASSERT(from != to && std::min(from, to) >= 0 && std::max(from, to) < members,
                  "No way leads from rank ", from, " to rank ", to, " of ", members);
  return reinterpret_cast<Ring*>(segment_.payload() + members * sizeof(Desk))[from * members + to];
}

void Exchange::send(Data data, int to) {
  segment_.check_usable();
  Ring& out = ring(segment_.member(), to);
  ++out.sends;
  if (strict_) segment_.wait([&](int member) { return member == to && out.receives < out.sends; });
  announce(data, to);
  push(data.bytes, to);
}

void Exchange::receive(Data data, int from) {
  segment_.check_usable();
  ++ring(from, segment_.member()).receives;
  segment_.wake(from);
  expect(data, from);
  pull(data.bytes, from);
}

void Exchange::announce(Data data, int to) {
  const Call call{Operation::kTransfer, data.type, data.bytes.size()};
  push(std::as_bytes(std::span(&call, 1)), to);
}

void Exchange::expect(Data data, int from) {
  Call sent{};
  pull(std::as_writable_bytes(std::span(&sent, 1)), from);
  Call{Operation::kTransfer, data.type, data.bytes.size()}.require_match(sent, from, segment_);
}

void Exchange::push(std::span<const std::byte> bytes, int to) {
  Ring& out = ring(segment_.member(), to);
  const auto room = [&] { return kRingBytes - (out.bytes_written - out.bytes_read); };
  while (!bytes.empty()) {
    if (room() == 0) segment_.wait([&](int member) { return member == to && room() == 0; });
    const size_t start = out.bytes_written % kRingBytes;
    const auto count = std::min<size_t>({bytes.size(), room(), kRingBytes - start, kStrideBytes});
    std::memcpy(&out.data[start], bytes.data(), count);
    out.bytes_written += count;
    segment_.wake(to);
    bytes = bytes.subspan(count);
  }
}

void Exchange::pull(std::span<std::byte> bytes, int from) {
  Ring& in = ring(from, segment_.member());
  const auto unread = [&] { return in.bytes_written - in.bytes_read; };
  while (!bytes.empty()) {
    if (unread() == 0) segment_.wait([&](int member) { return member == from && unread() == 0; });
    const size_t start = in.bytes_read % kRingBytes;
    const auto count = std::min<size_t>({bytes.size(), unread(), kRingBytes - start, kStrideBytes});
    std::memcpy(bytes.data(), &in.data[start], count);
    in.bytes_read += count;
    segment_.wake(from);
    bytes = bytes.subspan(count);
  }
}

std::byte* Exchange::slot_to_fill() const { return desk(segment_.member()).slots[rounds_ % 2].data(); }

const std::byte* Exchange::filled_slot(int member) const {
  return desk(member).slots[(rounds_ - 1) % 2].data();
}

void Exchange::meet(const Call& call) {
  const size_t turn = rounds_ % 2;
  Desk& own = desk(segment_.member());
  own.calls[turn] = call;
  own.meetings = ++rounds_;
  segment_.wake_others();
  segment_.wait([&](int member) { return desk(member).meetings < rounds_; });
  for (int member = 0; member < segment_.members(); ++member) {
    call.require_match(desk(member).calls[turn], member, segment_);
  }
}

void Exchange::barrier() {
  segment_.check_usable();
  meet({.operation = Operation::kBarrier});
}

void Exchange::all_gather(Data own, std::span<const Data> all) {
  segment_.check_usable();
  const Call call{Operation::kGather, own.type, own.bytes.size()};
  for (size_t offset = 0; offset < own.bytes.size(); offset += kSlotBytes) {
    const std::span<std::byte> piece = clip(own.bytes, offset, kSlotBytes);
    std::ranges::copy(piece, slot_to_fill());
    meet(call);
    for (int member = 0; member < segment_.members(); ++member) {
      std::byte* place = &all[member].bytes[offset];
      if (place != piece.data()) std::copy_n(filled_slot(member), piece.size(), place);
    }
  }
}

// A slot has a lane for each member, which holds a piece of that member's part.
void Exchange::reduce_scatter(Data all) {
  segment_.check_usable();
  const Call call{Operation::kScatter, all.type, all.bytes.size()};
  const int members = segment_.members();
  const int me = segment_.member();
  const size_t part_bytes = all.bytes.size() / members;
  const size_t lane_bytes = kSlotBytes / members / kLineBytes * kLineBytes;
  std::vector<const std::byte*> terms(members);
  for (size_t offset = 0; offset < part_bytes; offset += lane_bytes) {
    const auto piece_of = [&](int member) {
      return clip(all.bytes.subspan(member * part_bytes, part_bytes), offset, lane_bytes);
    };
    for (int member = 0; member < members; ++member) {
      if (member != me) std::ranges::copy(piece_of(member), slot_to_fill() + member * lane_bytes);
    }
    meet(call);
    for (int member = 0; member < members; ++member) terms[member] = filled_slot(member) + me * lane_bytes;
    terms[me] = piece_of(me).data();
    adder_for(all.type)(terms, piece_of(me));
  }
}

// In turn k, each member sends to the one k places on and receives from the one k places back. It does both a
// stride at a time, or all could wait for room in a ring that nobody drains.
void Exchange::all_to_all(std::span<const Data> sent, std::span<const Data> received) {
  segment_.check_usable();
  const int members = segment_.members();
  const int me = segment_.member();
  FULLBORE_ASSERT(sent[me].bytes.size() == received[me].bytes.size(),
                  "A rank must receive what it sends itself");
  std::ranges::copy(sent[me].bytes, received[me].bytes.begin());
  for (int turn = 1; turn < members; ++turn) {
    const int to = (me + turn) % members;
    const int from = (me + members - turn) % members;
    announce(sent[to], to);
    expect(received[from], from);
    const size_t longer = std::max(sent[to].bytes.size(), received[from].bytes.size());
    for (size_t offset = 0; offset < longer; offset += kStrideBytes) {
      push(clip(sent[to].bytes, offset, kStrideBytes), to);
      pull(clip(received[from].bytes, offset, kStrideBytes), from);
    }
  }
}

void Exchange::all_reduce(Data data) {
  segment_.check_usable();
  const Call call{Operation::kSum, data.type, data.bytes.size()};
  for (size_t offset = 0; offset < data.bytes.size(); offset += kSlotBytes) {
    const std::span<std::byte> piece = clip(data.bytes, offset, kSlotBytes);
    std::ranges::copy(piece, slot_to_fill());
    meet(call);
    if (segment_.members() > 2 && piece.size() >= kMinBytesToSumInParts) {
      sum_slots_in_parts(call, piece);
    } else {
      sum_slots(data.type, 0, piece);
    }
  }
}

void Exchange::sum_slots(c10::ScalarType type, size_t offset, std::span<std::byte> sums) const {
  std::vector<const std::byte*> terms(segment_.members());
  for (int member = 0; member < segment_.members(); ++member) terms[member] = filled_slot(member) + offset;
  adder_for(type)(terms, sums);
}

// Each member adds up one part and shows it in a second round, so its work does not grow with the group.
void Exchange::sum_slots_in_parts(const Call& call, std::span<std::byte> sums) {
  const size_t part_bytes = round_up(ceil_div(std::ssize(sums), segment_.members()), kTileBytes);
  const auto part_of = [&](int member) { return clip(sums, member * part_bytes, part_bytes); };
  const std::span<std::byte> own = part_of(segment_.member());
  sum_slots(call.type, own.data() - sums.data(), {slot_to_fill(), own.size()});
  meet(call);
  for (int member = 0; member < segment_.members(); ++member) {
    std::copy_n(filled_slot(member), part_of(member).size(), part_of(member).begin());
  }
}

}  // namespace fullbore
