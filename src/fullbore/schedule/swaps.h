#pragma once

#include <array>
#include <cstdint>

#include "fullbore/schedule/program.h"

// Gathering and offloading are one idea: some cargo is on the device only around the actions that use it.
namespace fullbore::schedule {

inline constexpr std::array kCargoes{Cargo::Weights, Cargo::Gradient, Cargo::Activations, Cargo::Operands};

// What an action does with its stage's cargo.
enum class Use : uint8_t { None, Creates, Needs, Ends };

Use use_of(Cargo cargo, const Action& action, const Program& program);

// The SwapIn or SwapOut of the cargo that `user` uses.
Action swap_for(Op op, Cargo cargo, const Action& user);

// A *visit* is a run of uses of the same cargo. Each visit's cargo is fetched as the visit before it begins,
// and leaves as its own ends, so a rank holds that of two visits at most.
Program add_swaps(Program program, Cargo cargo);

}  // namespace fullbore::schedule
