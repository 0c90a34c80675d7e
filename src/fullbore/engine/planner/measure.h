#pragma once

#include <filesystem>

#include "fullbore/engine/planner/hardware.h"

namespace fullbore::planner {

// The hardware with the speeds that this host shows, in a few seconds. A small decoder trains on all cores,
// or on that GPU, and the speeds are those at which a Pace predicts its times. A CPU's tier is tried in
// `folder`.
Hardware measure_speeds(Hardware hardware, at::Device device, at::ScalarType dtype,
                        const std::filesystem::path& folder);

}  // namespace fullbore::planner
