#include "fullbore/pipeline/links.h"

#include <algorithm>
#include <limits>
#include <set>

#include "fullbore/base/clock.h"

namespace fullbore::pipeline {

Links::Links(const schedule::Program& program, const Runtime& runtime, Mesh& mesh)
    : runtime_(runtime), rank_(mesh.pipeline_rank()) {
  std::set<std::pair<int, int>> channels;  // Sorted, so that all ranks connect in one order.
  for (const schedule::Edge& edge : program.edges) {
    const int from = program.rank_of_stage[edge.from];
    const int to = program.rank_of_stage[edge.to];
    if (from != to) channels.insert({{from, to}, {to, from}});
  }
  for (const auto& [from, to] : channels) {
    if (from != rank_ && to != rank_) continue;
    Group group = mesh.connect_pipeline("channel", {from, to});
    if (from == rank_) {
      outgoing_.try_emplace(to, std::move(group), runtime);
    } else {
      incoming_.try_emplace(from, std::move(group), runtime.pool, runtime.max_delay);
    }
  }
}

void Links::send(int rank, Message message) {
  Outgoing& channel = outgoing_.at(rank);
  // Nothing waits for a send, so this is where a failed one shows.
  if (channel.last_send.ready()) channel.last_send.wait();

  last_message_bytes_ = 0;
  for (const at::Tensor& tensor : message)
    last_message_bytes_ += tensor.defined() ? static_cast<int64_t>(tensor.nbytes()) : 0;
  channel.last_send = channel.sender.post(std::move(message));
}

Delivery Links::receive(int rank) { return incoming_.at(rank).post(); }

void Links::finish_sends() const {
  for (const auto& [rank, channel] : outgoing_) channel.last_send.wait();
}

double Links::measure_latency() {
  double round_trips = 0;
  for (const auto& [neighbour, channel] : outgoing_) round_trips += fastest_round_trip(neighbour);
  return outgoing_.empty() ? 0 : round_trips / 2 / static_cast<double>(outgoing_.size());
}

// The ball goes to and fro, and each side times it from throw to catch.
double Links::fastest_round_trip(int neighbour) {
  constexpr int kTrips = 4;
  const bool serves = rank_ < neighbour;
  Message ball =
      serves ? Message{runtime_.pool.empty({last_message_bytes_}, at::kByte)} : receive(neighbour).take();
  double fastest = std::numeric_limits<double>::infinity();
  for (int trip = serves ? 0 : 1; trip < kTrips; ++trip) {
    const double thrown = now();
    send(neighbour, std::move(ball));
    ball = receive(neighbour).take();
    synchronize(runtime_.device);
    fastest = std::min(fastest, now() - thrown);
  }
  if (!serves) send(neighbour, std::move(ball));
  return fastest;
}

}  // namespace fullbore::pipeline
