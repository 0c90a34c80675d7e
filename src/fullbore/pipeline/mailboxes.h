#pragma once

#include <compare>
#include <map>

#include "fullbore/comm/channel.h"

namespace fullbore::pipeline {

// Activations go to a later stage, gradients to an earlier one.
struct Address {
  int from;
  int to;
  int microbatch;

  Address reversed() const { return {to, from, microbatch}; }
  auto operator<=>(const Address&) const = default;
};

// The messages between stages that wait on this rank. A stage sees only these, and cannot tell whether its
// neighbour is on the same rank: where it is not, the executor carries the message from mailbox to mailbox.
class Mailboxes {
 public:
  void put(const Address& address, Delivery delivery);
  bool holds(const Address& address) const { return deliveries_.contains(address); }
  // Waits for a message that is on its way.
  Message take(const Address& address);

  // Waits for all messages and drops them.
  void clear();
  void expect_empty() const;

  // All the time that take() has waited.
  double seconds_waited() const { return seconds_waited_; }

 private:
  std::map<Address, Delivery> deliveries_;
  double seconds_waited_ = 0;
};

}  // namespace fullbore::pipeline
