#include "fullbore/schedule/lean_v.h"

#include "fullbore/base/arithmetic.h"
#include "fullbore/schedule/search/steps.h"

namespace fullbore::schedule::patterns {
namespace {

// In passes, six of which make a period. The pauses at the turns keep a rank's passes from falling on one
// another.
struct Timetable {
  int away;           // From one rank to the next, away from the first.
  int back;           // The same on the way back.
  int at_loss;        // From the last F to the first I.
  int at_turn;        // From one I to the next on the last rank.
  int64_t in_flight;  // The most forwards of a stage that a rank holds, between them and their W passes.
};

void follow(const Timetable& timetable, Draft& draft) {
  constexpr double kPeriod = 6;
  const int ranks = draft.ranks();
  std::vector<double> gaps;
  for (const int turn : {1, timetable.at_turn}) {
    gaps.insert(gaps.end(), ranks - 1, timetable.away / kPeriod);
    gaps.push_back(turn / kPeriod);
    gaps.insert(gaps.end(), ranks - 1, timetable.back / kPeriod);
    gaps.push_back(timetable.at_loss / kPeriod);
  }
  gaps.pop_back();

  // Memory is counted as if I freed nothing, so that the peak holds however it is split between I and W. A
  // little latency keeps the packing from using up the slack that unequal passes will need.
  const Costs costs{.stages = std::vector(draft.stages(), StageCost{.memory = {1, 0, -1}}), .latency = 0.1};
  const search::Board board({draft.rank_of_stage(), ranks, draft.microbatches(), costs,
                             static_cast<double>(timetable.in_flight), Objective::Makespan});
  const search::Order packed = dispatch(board, stagger(board, gaps), {});
  board.write(place_weights(board, board.skeleton_of(packed), 0), draft);
}

}  // namespace

void v_half(Draft& draft) {
  const int ranks = draft.ranks();
  follow({.away = 2,
          .back = 1,
          .at_loss = ranks % 2 == 0 ? 4 : 1,
          .at_turn = 2,
          .in_flight = 2 * ceil_div(ranks + 1, 2)},
         draft);
}

void v_min(Draft& draft) {
  const int ranks = draft.ranks();
  follow({.away = 1,
          .back = 1,
          .at_loss = ranks % 3 == 0 ? 3 : 1,
          .at_turn = 1,
          .in_flight = 2 * ceil_div(ranks + 2, 3)},
         draft);
}

}  // namespace fullbore::schedule::patterns
