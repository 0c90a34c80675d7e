#pragma once

#include <span>

#include "fullbore/engine/planner/hardware.h"
#include "fullbore/engine/planner/workload.h"

namespace fullbore::planner {

// The most bytes that one rank has.
struct Footprint {
  double device = 0;
  double tier = 0;
};

// Of the weights and the optimizer's state, which last from step to step.
Footprint lasting_footprint(const Load& load, const Setup& setup);

// Of the copy that waits in host memory until it is written, at the worst. Offloaded state needs none.
Footprint checkpoint_footprint(const Load& load, const Hardware& hardware, const Setup& setup);

// Of all that comes and goes, found by following one rank's actions in a compiled program.
Footprint passing_footprint(std::span<const schedule::Action> actions, std::span<const Load> blocks,
                            const Hardware& hardware, const Setup& setup, const Workload& workload);

}  // namespace fullbore::planner
