#pragma once

#include <map>

#include "fullbore/comm/channel.h"
#include "fullbore/comm/mesh.h"
#include "fullbore/params/runtime.h"
#include "fullbore/schedule/program.h"

namespace fullbore::pipeline {

// A channel to and a channel from each pipeline rank with which this one shares an edge of the program.
class Links {
 public:
  // Collective.
  Links(const schedule::Program& program, const Runtime& runtime, Mesh& mesh);

  // These only post the transfer.
  void send(int rank, Message message);
  Delivery receive(int rank);
  // Waits until all that was posted has been sent.
  void finish_sends() const;

  // Collective, while no transfer is under way: the seconds that a message like the last one sent takes to
  // reach a neighbour, as the mean over the neighbours.
  double measure_latency();

 private:
  struct Outgoing {
    Outgoing(Group group, const Runtime& runtime)
        : sender(std::move(group), runtime.device, runtime.max_delay, runtime.latency) {}

    Sender sender;
    Event last_send;
  };

  double fastest_round_trip(int neighbour);

  const Runtime& runtime_;
  int rank_;
  std::map<int, Outgoing> outgoing_;
  std::map<int, Receiver> incoming_;
  int64_t last_message_bytes_ = 0;
};

}  // namespace fullbore::pipeline
