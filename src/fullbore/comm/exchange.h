#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "fullbore/comm/segment.h"

namespace fullbore {

// Transfers and collectives through a segment, in memory that does not grow with the data. Calls block.
//
// A transfer streams through the *ring* of its sender and receiver. A collective goes in *rounds*: each
// member fills a *slot* of its own, all meet, and each reads the slots of all. A member has two slots and
// uses them in turn, so one meeting a round is enough: whoever has come to a meeting has finished reading the
// round before.
class Exchange {
 public:
  struct Data {
    std::span<std::byte> bytes;
    c10::ScalarType type;
  };

  static size_t payload_bytes(int members);

  // With `strict`, a send waits until its receive is posted, and else only for room in the ring.
  Exchange(Segment& segment, bool strict) : segment_(segment), strict_(strict) {}

  void send(Data data, int to);
  void receive(Data data, int from);

  // Adds in the order of the members, so each gets the same bits. 16-bit floats are added in fp32.
  void all_reduce(Data data);
  // `all` has a place for each member's data.
  void all_gather(Data own, std::span<const Data> all);
  // `all` has a part for each member, and this member's part becomes the sum of all members' such parts.
  void reduce_scatter(Data all);
  // Each has a part for each member, of any length.
  void all_to_all(std::span<const Data> sent, std::span<const Data> received);
  void barrier();

 private:
  struct Call;
  struct Ring;
  struct Desk;

  Ring& ring(int from, int to) const;
  void announce(Data data, int to);
  void expect(Data data, int from);
  void push(std::span<const std::byte> bytes, int to);
  void pull(std::span<std::byte> bytes, int from);

  Desk& desk(int member) const;
  std::byte* slot_to_fill() const;
  const std::byte* filled_slot(int member) const;
  void meet(const Call& call);
  void sum_slots(c10::ScalarType type, size_t offset, std::span<std::byte> sums) const;
  void sum_slots_in_parts(const Call& call, std::span<std::byte> sums);

  Segment& segment_;
  bool strict_;
  uint64_t rounds_ = 0;
};

}  // namespace fullbore
