#include "fullbore/engine/planner/pace.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace fullbore::planner {

Pace::Pace(const Hardware& hardware, const Setup& setup, const Workload& workload)
    : hardware_(hardware),
      setup_(setup),
      workload_(workload),
      layout_(setup.options.layout),
      ranks_on_a_host_(hardware.ranks_on_a_host(layout_.ranks())) {
  const double threads = hardware.gpus ? 1 : setup.threads;
  const double devices = std::min(threads, static_cast<double>(hardware.devices) / ranks_on_a_host_);
  // Tensor ranks divide each layer and then wait for the slowest, as threads do.
  flops_ = hardware.flops * devices / (1 + hardware.serial_share * (threads * layout_.tp - 1));
  memory_bandwidth_ = hardware.memory_bandwidth * devices;
  tier_bandwidth_ = hardware.tier_bandwidth * std::min(devices, 1.0);  // One thread copies.
}

double Pace::collectives(double count, double bytes, int members, int stride) const {
  if (members == 1) return 0;
  double bandwidth = hardware_.link_bandwidth;
  double latency = hardware_.link_latency;
  if (int64_t{members} * stride > ranks_on_a_host_) {
    // The members on one host pool their shares of its network.
    const double neighbours = std::max(1, ranks_on_a_host_ / stride);
    bandwidth = std::min(bandwidth, hardware_.network_bandwidth * neighbours / ranks_on_a_host_);
    latency = hardware_.network_latency;
  }
  const auto rounds = static_cast<double>(std::bit_width(static_cast<unsigned>(members - 1)));
  return count * rounds * latency + bytes * (members - 1) / members / bandwidth;
}

double Pace::among_owners(const Load& load, double element_bytes) const {
  return collectives(load.blocks, (load.weights + load.tables) * element_bytes, layout_.dp, layout_.tp) +
         collectives(load.mixtures, load.expert_weights * element_bytes, layout_.dp / layout_.ep,
                     layout_.tp * layout_.ep);
}

double Pace::within_shard_group(const Load& load) const {
  if (setup_.options.sharding.zero < 3) return 0;
  const int group = setup_.options.sharding.shard_group;
  return collectives(load.blocks, (load.weights + load.tables) * setup_.value_bytes(), group, layout_.tp) +
         collectives(load.mixtures, load.expert_weights * setup_.value_bytes(),
                     group / std::gcd(group, layout_.ep), layout_.tp * layout_.ep);
}

double Pace::together(double computation, double transfer) const {
  return std::max(computation, transfer) + hardware_.interference * std::min(computation, transfer);
}

schedule::PassFigures Pace::passes(const Load& load) const {
  const EngineOptions& options = setup_.options;
  Load dense = load;  // A table's backward reads no weights, and its gradient is only some rows.
  dense.tables = 0;
  const Holding held = holding_of(dense, options);
  const auto compute = [&](double flop, double bytes) {
    return flop / flops_ + bytes / memory_bandwidth_ + load.matrices * hardware_.call_seconds;
  };
  const double weights = held.whole * setup_.value_bytes();
  const double gradient = held.whole * sizeof(float);

  const double tensor_gathers =
      collectives(load.tensor_sums, load.tensor_sums * workload_.stream, layout_.tp, 1);
  const double round_trips =
      2 * collectives(load.mixtures, load.mixtures * workload_.dispatched, layout_.ep, layout_.tp);
  const double swaps =
      on_tier(options.offload.activations, options.schedule.recompute ? load.input : load.saved);
  const double operand_swaps = on_tier(options.offload.deferred, load.deferred);
  const auto through = [&](double flop, double transfers) {
    return together(compute(flop, weights + 2 * load.saved), transfers + round_trips + swaps) +
           2 * tensor_gathers;
  };

  // A gradient that is reduced at once is written, and then added to a shard. Another is read and written.
  const bool reduces = options.sharding.each_microbatch;
  const double kept = (reduces ? held.gradient : held.whole) * sizeof(float);
  const double accumulation = reduces ? gradient + 3 * held.shard * sizeof(float) : 2 * gradient;
  const double beside_weight = (reduces ? among_owners(dense, sizeof(float)) : 0) + operand_swaps +
                               (layout_.sp ? tensor_gathers : 0) +
                               on_tier(options.offload.gradients, 2 * kept);
  return {.forward = through(load.flop.forward, within_shard_group(load)),
          .input = through(load.flop.input, within_shard_group(dense) + operand_swaps),
          .weight = together(compute(load.flop.weight, accumulation + load.deferred), beside_weight)};
}

double Pace::latency() const {
  const double bytes = workload_.stream / (layout_.sp ? layout_.tp : 1);
  return collectives(1, 2 * bytes, 2, static_cast<int>(layout_.ranks() / std::min(layout_.pp, 2)));
}

double Pace::ending(const Load& load) const {
  const EngineOptions& options = setup_.options;
  const Holding held = holding_of(load, options);
  Load dense = load;
  dense.tables = 0;
  const double sums = (options.sharding.each_microbatch ? 0 : among_owners(dense, sizeof(float))) +
                      (options.sharding.zero == 0 ? among_owners(load, sizeof(float)) : 0);
  const bool has_stale_weights = held.working > held.state;
  const double gathers =
      has_stale_weights ? among_owners(load, setup_.value_bytes() * held.working / held.whole) : 0;

  // The norm reads a shard of the gradient, and the update all that has state.
  const double gradient = (held.shard + held.state) * sizeof(float);
  const double state = 2 * held.state * setup_.state_bytes();
  const double update =
      together((gradient + state + 2 * held.state * setup_.value_bytes()) / memory_bandwidth_,
               on_tier(options.offload.optimizer, state) +
                   on_tier(options.offload.gradients, 2 * held.gradient * sizeof(float)));

  // The sums run beside the last microbatch's backward, and the gathers beside the first one's forward.
  const auto [forward, input, weight] = passes(load);
  return together(input + weight, sums) + update + together(forward, gathers) - (forward + input + weight);
}

double Pace::tie() const {
  const double bytes = holding_of({.tables = workload_.tied}, setup_.options).state * sizeof(float);
  return collectives(2, 2 * bytes, 2, static_cast<int>(layout_.ranks() / 2));
}

}  // namespace fullbore::planner
