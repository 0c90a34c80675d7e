#include "fullbore/schedule/patterns.h"

#include <algorithm>
#include <initializer_list>

#include "fullbore/base/arithmetic.h"

namespace fullbore::schedule::patterns {
namespace {

using enum Op;

struct Pass {
  Op op;
  int stage;
};

void repeat(Draft& draft, int times, std::initializer_list<Pass> passes) {
  for (int i = 0; i < times; ++i) {
    for (const Pass& pass : passes) draft.add(pass.op, pass.stage);
  }
}

// After `lead` forwards, forwards and backwards alternate. Each W trails its I by `lag` microbatches.
void alternate_split(Draft& draft, int stage, int lead, int lag) {
  repeat(draft, lead, {{Forward, stage}});
  repeat(draft, lag, {{Forward, stage}, {Input, stage}});
  repeat(draft, draft.microbatches(), {{Forward, stage}, {Input, stage}, {Weight, stage}});
}

// Microbatches go through a rank's stages in groups. A group smaller than the number of ranks would stall, so
// the remainder is spread over the groups. The first `split` backwards leave their W passes for the end.
void interleave(Draft& draft, int rank, int split) {
  const int ranks = draft.ranks();
  const int chunks = draft.stages() / ranks;
  const int groups = std::max(1, draft.microbatches() / ranks);
  const auto size_of = [&](int group) { return (draft.microbatches() + groups - 1 - group) / groups; };
  std::vector<int> chunk_of;  // By pass.
  for (int group = 0; group < groups; ++group) {
    for (int chunk = 0; chunk < chunks; ++chunk) chunk_of.insert(chunk_of.end(), size_of(group), chunk);
  }
  const int passes = draft.microbatches() * chunks;
  const int lead = std::min(passes, (chunks - 1) * size_of(0) + 2 * (ranks - 1 - rank));
  for (int forward = 0; forward < passes + lead; ++forward) {
    if (forward < passes) draft.add(Forward, chunk_of[forward] * ranks + rank);
    if (const int backward = forward - lead; backward >= 0) {
      draft.add(backward < split ? Input : Backward, (chunks - 1 - chunk_of[backward]) * ranks + rank);
    }
  }
}

}  // namespace

void gpipe(Draft& draft) {
  for (int stage = 0; stage < draft.stages(); ++stage) {
    repeat(draft, draft.microbatches(), {{Forward, stage}});
    repeat(draft, draft.microbatches(), {{Backward, stage}});
  }
}

void one_f_one_b(Draft& draft) {
  for (int stage = 0; stage < draft.stages(); ++stage) {
    repeat(draft, draft.stages() - 1 - stage, {{Forward, stage}});
    repeat(draft, draft.microbatches(), {{Forward, stage}, {Backward, stage}});
  }
}

void zb_h1(Draft& draft) {
  for (int stage = 0; stage < draft.stages(); ++stage) {
    alternate_split(draft, stage, draft.stages() - 1 - stage, stage);
  }
}

void zb_h2(Draft& draft) {
  for (int stage = 0; stage < draft.stages(); ++stage) {
    alternate_split(draft, stage, 2 * (draft.stages() - 1 - stage), 2 * stage);
  }
}

void interleaved(Draft& draft) {
  for (int rank = 0; rank < draft.ranks(); ++rank) interleave(draft, rank, 0);
}

void nanopipe(Draft& draft) {
  for (int rank = 0; rank < draft.ranks(); ++rank) interleave(draft, rank, 2 * rank);
}

void zb_v(Draft& draft) {
  const int ranks = draft.ranks();
  const int microbatches = std::max(draft.microbatches(), 2 * ranks - 1);
  for (int rank = 0; rank < ranks; ++rank) {
    const int down = rank;
    const int up = 2 * ranks - 1 - rank;
    const int to_turn = ranks - rank;
    repeat(draft, 2 * to_turn - 1, {{Forward, down}});
    repeat(draft, rank, {{Forward, up}, {Forward, down}});
    repeat(draft, to_turn, {{Forward, up}, {Input, up}, {Weight, up}});
    repeat(draft, microbatches - ranks,
           {{Forward, down}, {Input, down}, {Weight, down}, {Forward, up}, {Input, up}, {Weight, up}});
    repeat(draft, rank, {{Input, down}, {Input, up}});
    repeat(draft, to_turn, {{Input, down}, {Weight, down}});
  }
}

void dualpipe_v(Draft& draft) {
  const int ranks = draft.ranks();
  const int microbatches = std::max(draft.microbatches(), 2 * ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const int down = rank;
    const int up = 2 * ranks - 1 - rank;
    const int below = ranks - 1 - rank;
    repeat(draft, 2 * below, {{Forward, down}});
    repeat(draft, rank + 1, {{Forward, down}, {Forward, up}});
    repeat(draft, below, {{Input, up}, {Weight, up}, {Forward, up}});
    repeat(draft, microbatches - up, {{Forward, down}, {Backward, up}, {Forward, up}, {Backward, down}});
    repeat(draft, below, {{Backward, up}, {Forward, up}, {Backward, down}});

    // The second half of the cool-down splits its backwards, and their W passes fill the waits that follow.
    std::deque<int> waiting;
    for (int pass = 0; pass < 2 * (rank + 1); ++pass) {
      const int stage = pass % 2 == 0 ? up : down;
      draft.add(pass <= rank ? Backward : Input, stage);
      if (pass > rank) waiting.push_back(stage);
    }
    for (int pass = 0; pass < below; ++pass) {
      repeat(draft, 1, {{Weight, waiting.front()}, {Input, down}});
      waiting.pop_front();
      waiting.push_back(down);
    }
  }
}

}  // namespace fullbore::schedule::patterns
