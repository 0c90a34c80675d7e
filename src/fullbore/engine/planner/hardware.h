#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "fullbore/base/json.h"

namespace fullbore::planner {

// The machines of a job, in bytes and seconds. A *device* is a GPU or, on a host without any, a core.
struct Hardware {
  bool gpus = false;
  int hosts = 1;
  int devices = 1;           // Of each host.
  std::optional<int> ranks;  // Where a launcher has started them.

  double memory = 0;       // Of each GPU, or of each host without any.
  double tier_memory = 0;  // Of each host: where offloaded data goes.
  double idle_memory = 0;  // What a rank takes before it has any tensor.
  double code_memory = 0;  // The part of that which the ranks of a host share.

  // Of each device, while all are busy. Bandwidths count each direction by itself, but for that of memory.
  double flops = 0;
  double memory_bandwidth = 0;
  double tier_bandwidth = 0;
  double serial_share = 0;  // Of a rank's work, which its threads cannot divide.
  double call_seconds = 0;  // For each matrix of a pass, however small.
  // How much of the shorter adds to the longer, when a transfer runs beside a computation.
  double interference = 0;

  double link_bandwidth = 0;  // Of each rank, within its host.
  double link_latency = 0;
  double network_bandwidth = 0;  // Of each host.
  double network_latency = 0;

  int ranks_on_a_host(int64_t job_ranks) const;
  // The ranks that draw on the same `memory`.
  int sharers_of_memory(int64_t job_ranks) const;
  // What they take together, from the sum of what each does.
  double joint_memory(double sum, int64_t job_ranks) const;
};

// From an object whose keys are the names above. It has `memory`. A speed that it lacks is that of a typical
// device, for arithmetic in that type.
Hardware read_hardware(const Json& given, at::ScalarType dtype);
Json to_json(const Hardware& hardware);

}  // namespace fullbore::planner
