#pragma once

#include <vector>

#include "fullbore/schedule/program.h"

// Rewrites of a verified program, to be applied in this order. Each yields a program that verifies.
namespace fullbore::schedule {

// Makes each block a stage of its own, in a chain; stages without blocks vanish. The W passes that end a
// rank's list are regrouped block by block, so that one block's reduction overlaps the passes of the next.
Program lower(const Program& program, const std::vector<int>& stage_of_block);

// Forgets after each F and recomputes before each I or B, except where the backward follows its forward at
// once.
Program add_recomputation(Program program);

// Reduces each stage's gradient right after its last W or B.
Program add_reductions(Program program);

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

}  // namespace fullbore::schedule
