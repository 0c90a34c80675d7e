#pragma once

#include "fullbore/schedule/costs.h"
#include "fullbore/schedule/program.h"

namespace fullbore::schedule {

// Throws a UserError that names the rank and the action unless the program does all of a step's work exactly
// once and cannot deadlock. A program has either all of its transfers or none, and likewise its reductions
// and the swaps of each cargo.
//
// Transfers are held to what NCCL can do. Each ordered pair of ranks has one channel without tags, on which
// the k-th send meets the k-th receive. Posting never blocks, a send completes only once its receive is
// posted, and a compute action waits for the receives of its inputs, which must be posted before it.
void verify(const Program& program);

// Also checks that no rank's memory ever passes the limit.
void verify(const Program& program, const Costs& costs, double memory_limit);

}  // namespace fullbore::schedule
