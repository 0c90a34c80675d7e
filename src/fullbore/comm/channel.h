#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <memory>
#include <vector>

#include "fullbore/comm/group.h"
#include "fullbore/memory/pool.h"
#include "fullbore/memory/stream.h"

// A *channel* carries messages one way between two ranks, in order and without tags. It has a group of its
// own, in which the sender is rank 0, and a stream at each end, so a send that waits for its receive holds up
// only the later messages of the same channel.
namespace fullbore {

// Any number of tensors, undefined ones too. Their shapes, types and requires_grad flags travel with them.
using Message = std::vector<at::Tensor>;

// A message that is here, or on its way.
class Delivery {
 public:
  explicit Delivery(Message message) : message_(std::make_shared<Message>(std::move(message))) {}
  Delivery(std::shared_ptr<Message> message, Event arrival)
      : message_(std::move(message)), arrival_(std::move(arrival)) {}

  // Waits for the message.
  Message take() &&;

 private:
  std::shared_ptr<Message> message_;
  Event arrival_;
};

class Sender {
 public:
  // `latency` holds every message back, to emulate a slower link.
  Sender(Group group, at::Device device, std::chrono::microseconds max_delay = {},
         std::chrono::microseconds latency = {});
  // Aborts the channel if a message is still on its way.
  ~Sender();

  // Returns at once. The tensors are held, and must not be written, until the event.
  Event post(Message message);

 private:
  Group group_;
  std::chrono::microseconds latency_;
  Event last_;
  Stream stream_;
};

class Receiver {
 public:
  Receiver(Group group, Pool pool, std::chrono::microseconds max_delay = {});
  // Aborts the channel if a message is still awaited.
  ~Receiver();

  // Returns at once, with the channel's next message.
  Delivery post();

 private:
  Group group_;
  Pool pool_;
  Event last_;
  Stream stream_;
};

}  // namespace fullbore
