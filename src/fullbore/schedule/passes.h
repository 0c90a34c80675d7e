#pragma once

#include <optional>
#include <set>
#include <vector>

#include "fullbore/schedule/program.h"

// Rewrites of a verified program, to be applied in this order. Each yields a program that verifies.
// Swaps (swaps.h) come between reductions and transfers.
namespace fullbore::schedule {

// Makes each block a stage of its own, in a chain; stages without blocks vanish. The W passes that end a
// rank's list are regrouped block by block, so that one block's reduction overlaps the passes of the next.
// The `tied` blocks go first there, since their gradients have the longest way to go.
Program lower(const Program& program, const std::vector<int>& stage_of_block, const std::set<int>& tied = {});

// Turns each I of these stages into a B, for blocks that cannot defer their weight gradients.
Program join_backward(Program program, const std::set<int>& stages);

// Forgets after each F and recomputes before each I or B, except where the backward follows its forward at
// once.
Program add_recomputation(Program program);

// Reduces each stage's gradient right after its last W or B, and with `each_microbatch` after the others too.
Program add_reductions(Program program, bool each_microbatch = false);

// Sends each message right after it is computed, and posts receives a few messages ahead of their use: far
// enough for the data to travel while the rank computes, and no further, since each one holds a buffer.
Program add_transfers(Program program);

// A step in two parts. Neither is a whole program, but each rank's opening followed by its rest is.
struct Phases {
  // All the forwards that can run before any backward. Every transfer posted here completes here, so the
  // opening can be thrown away and run again.
  Program opening;
  Program rest;
};

Phases split_opening(const Program& with_transfers);

// The forwards of a step, for a run without a backward. Swaps and transfers can be added to them, but they
// are not a whole step, and do not verify.
Program keep_forwards(const Phases& phases);

// The first W or B that comes before that of an earlier microbatch.
std::optional<Action> first_reordered_gradient(const Program& program);

}  // namespace fullbore::schedule
