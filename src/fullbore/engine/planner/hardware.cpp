#include "fullbore/engine/planner/hardware.h"

#include <array>
#include <utility>

#include "fullbore/base/arithmetic.h"

namespace fullbore::planner {
namespace {

// A rank's threads and its transfers take turns on the same cores.
constexpr Hardware kTypicalCores{.idle_memory = 250e6,
                                 .code_memory = 100e6,
                                 .flops = 80e9,
                                 .memory_bandwidth = 10e9,
                                 .tier_bandwidth = 0.5e9,
                                 .serial_share = 0.03,
                                 .call_seconds = 20e-6,
                                 .interference = 1,
                                 .link_bandwidth = 2e9,
                                 .link_latency = 50e-6,
                                 .network_bandwidth = 1e9,
                                 .network_latency = 200e-6};

// The links are on the slow side, since to trust a link that is not there costs more than to spare one.
constexpr Hardware kTypicalGpus{.gpus = true,
                                .idle_memory = 1.5e9,
                                .flops = 300e12,
                                .memory_bandwidth = 1.5e12,
                                .tier_bandwidth = 20e9,
                                .call_seconds = 20e-6,
                                .interference = 0.15,
                                .link_bandwidth = 50e9,
                                .link_latency = 10e-6,
                                .network_bandwidth = 25e9,
                                .network_latency = 20e-6};
constexpr double kSlowdownWithoutTensorCores = 10;

constexpr std::array kHardwareFigures{std::pair{"memory", &Hardware::memory},
                                      std::pair{"tier_memory", &Hardware::tier_memory},
                                      std::pair{"idle_memory", &Hardware::idle_memory},
                                      std::pair{"code_memory", &Hardware::code_memory},
                                      std::pair{"flops", &Hardware::flops},
                                      std::pair{"memory_bandwidth", &Hardware::memory_bandwidth},
                                      std::pair{"tier_bandwidth", &Hardware::tier_bandwidth},
                                      std::pair{"serial_share", &Hardware::serial_share},
                                      std::pair{"link_bandwidth", &Hardware::link_bandwidth},
                                      std::pair{"link_latency", &Hardware::link_latency},
                                      std::pair{"network_bandwidth", &Hardware::network_bandwidth}};

}  // namespace

int Hardware::ranks_on_a_host(int64_t job_ranks) const {
  return static_cast<int>(ceil_div(job_ranks, hosts));
}

int Hardware::sharers_of_memory(int64_t job_ranks) const {
  return static_cast<int>(ceil_div(ranks_on_a_host(job_ranks), gpus ? devices : 1));
}

double Hardware::joint_memory(double sum, int64_t job_ranks) const {
  return sum - (sharers_of_memory(job_ranks) - 1) * code_memory;
}

Hardware read_hardware(const Json& given, at::ScalarType dtype) {
  Hardware hardware = given.value("gpus", false) ? kTypicalGpus : kTypicalCores;
  if (hardware.gpus && dtype == at::kFloat) hardware.flops /= kSlowdownWithoutTensorCores;
  hardware.hosts = given.value("hosts", 1);
  hardware.devices = given.value("devices", 1);
  if (given.contains("ranks")) hardware.ranks = given["ranks"].get<int>();
  for (const auto& [key, figure] : kHardwareFigures) hardware.*figure = given.value(key, hardware.*figure);
  return hardware;
}

Json to_json(const Hardware& hardware) {
  Json json{{"gpus", hardware.gpus}, {"hosts", hardware.hosts}, {"devices", hardware.devices}};
  if (hardware.ranks) json["ranks"] = *hardware.ranks;
  for (const auto& [key, figure] : kHardwareFigures) json[key] = hardware.*figure;
  return json;
}

}  // namespace fullbore::planner
