#include "fullbore/schedule/program.h"

#include <array>
#include <utility>

namespace fullbore::schedule {

Program empty_chain(std::vector<int> rank_of_stage, int ranks, int microbatches) {
  Program program{.microbatches = microbatches, .rank_of_stage = std::move(rank_of_stage)};
  for (int stage = 1; stage < program.stages(); ++stage) program.edges.push_back({stage - 1, stage});
  program.actions.resize(ranks);
  return program;
}

std::string to_string(const Action& action) {
  static constexpr std::array kNames = {"F",      "I",      "W",      "B",         "SEND_F",     "RECV_F",
                                        "SEND_B", "RECV_B", "FORGET", "RECOMPUTE", "REDUCE_GRAD"};
  std::string text = std::to_string(action.stage) + kNames.at(static_cast<size_t>(action.op));
  if (action.microbatch >= 0) text += std::to_string(action.microbatch);
  return text;
}

}  // namespace fullbore::schedule
