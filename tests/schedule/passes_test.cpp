#include "fullbore/schedule/passes.h"

#include <map>
#include <set>

#include "fullbore/base/error.h"
#include "fullbore/schedule/swaps.h"
#include "fullbore/schedule/verify.h"
#include "schedule/samples.h"
#include "support/errors.h"

namespace fullbore::schedule {
namespace {

std::vector<Action> without_transfers(std::vector<Action> actions) {
  std::erase_if(actions, [](const Action& action) { return is_transfer(action.op); });
  return actions;
}

// The most receives that a rank has posted and not used. Each compute action here has one input at most.
int most_receives_open(const Program& program) {
  size_t most = 0;
  for (const auto& actions : program.actions) {
    std::set<Action> open;
    for (const Action& action : actions) {
      if (is_receive(action.op)) open.insert({action.op, action.stage, action.microbatch});
      if (action.op == Op::Forward) open.erase({Op::ReceiveForward, action.stage, action.microbatch});
      if (computes_input_gradient(action.op))
        open.erase({Op::ReceiveBackward, action.stage, action.microbatch});
      most = std::max(most, open.size());
    }
  }
  return static_cast<int>(most);
}

TEST(Lower, RunsBlocksForwardAndBackAndGroupsTrailingWeights) {
  const Program lowered = lower(generate({"zb-h1", 2, 3}), {0, 1, 1});
  EXPECT_EQ(lowered.rank_of_stage, std::vector({0, 1, 1}));
  EXPECT_EQ(cells(lowered.actions[1]),
            "1F0 2F0 2I0 1I0 1F1 2F1 2I1 1I1 2W0 1W0 1F2 2F2 2I2 1I2 2W1 2W2 1W1 1W2");
}

TEST(Lower, DropsEmptyStages) {
  const Program lowered = lower(generate({"zb-v", 2, 1}), {0, 2});
  EXPECT_EQ(lowered.edges, std::vector<Edge>({{0, 1}}));
  EXPECT_EQ(cells(lowered.actions[0]), "0F0 0I0 0W0");
  EXPECT_EQ(cells(lowered.actions[1]), "1F0 1I0 1W0");
}

TEST(Recomputation, SparesABackwardThatFollowsItsForward) {
  const Program program = add_recomputation(generate({"1f1b", 2, 2}));
  EXPECT_EQ(cells(program.actions[0]), "0F0 0FORGET0 0F1 0FORGET1 0RECOMPUTE0 0B0 0RECOMPUTE1 0B1");
  EXPECT_EQ(cells(program.actions[1]), "1F0 1B0 1F1 1B1");
}

TEST(Reductions, FollowEachStagesLastWeightGradient) {
  const Program program = add_reductions(lower(generate({"zb-h1", 2, 2}), {0, 1, 1}));
  EXPECT_TRUE(cells(program.actions[1]).ends_with("1I1 2W0 2W1 2REDUCE_GRAD 1W0 1W1 1REDUCE_GRAD"));
}

TEST(Reductions, OfATiedBlockGoFirst) {
  const Program program = add_reductions(lower(generate({"zb-h1", 2, 2}), {0, 1, 1}, /*tied=*/{1}));
  EXPECT_TRUE(cells(program.actions[1]).ends_with("1I1 1W0 1W1 1REDUCE_GRAD 2W0 2W1 2REDUCE_GRAD"));
}

TEST(Reductions, CanFollowEachMicrobatch) {
  const Program program =
      add_reductions(join_backward(generate({"zb-h1", 2, 2}), {1}), /*each_microbatch=*/true);
  EXPECT_EQ(cells(program.actions[1]), "1F0 1B0 1REDUCE_GRAD0 1F1 1B1 1REDUCE_GRAD");
  EXPECT_NO_THROW(verify(program));
}

TEST(Swaps, GatherOneBlockAheadAndKeepWhatIsNeededAgainAtOnce) {
  Program program = lower(generate({"1f1b", 1, 1}), {0, 0, 0, 0});
  program.lookup_stages = {0};
  EXPECT_EQ(cells(add_swaps(program, Cargo::Weights).actions[0]),
            "0UNSHARD 1UNSHARD 0F0 0RESHARD 2UNSHARD 1F0 1RESHARD 3UNSHARD 2F0 3F0 3B0 3RESHARD "
            "1UNSHARD 2B0 2RESHARD 1B0 1RESHARD 0B0");
}

TEST(Swaps, LeaveRandomProgramsSoundWithTwoCargoesAtMost) {
  Dice dice(10);
  for (int trial = 0; trial < 200; ++trial) {
    SCOPED_TRACE(cat("trial ", trial));
    Program program = random_lowered_program(dice);
    for (const Cargo cargo : kCargoes) program = add_swaps(std::move(program), cargo);
    EXPECT_NO_THROW(verify(add_transfers(program)));
    for (const auto& actions : program.actions) {
      std::map<Cargo, int> present;
      for (const Action& action : actions) {
        for (const Cargo cargo : kCargoes) {
          const Use use = use_of(cargo, action, program);
          if (use == Use::Creates || (action.cargo == cargo && action.op == Op::SwapIn)) ++present[cargo];
          if (use == Use::Ends || (action.cargo == cargo && action.op == Op::SwapOut)) --present[cargo];
          ASSERT_LE(present[cargo], 2) << to_string(action);
        }
      }
    }
  }
}

TEST(Swaps, AreVerified) {
  const Program sound = add_swaps(lower(generate({"1f1b", 1, 1}), {0, 0, 0}), Cargo::Weights);
  const auto without = [&](int place) {
    Program program = sound;
    program.actions[0].erase(place < 0 ? program.actions[0].end() + place
                                       : program.actions[0].begin() + place);
    return program;
  };
  EXPECT_ERROR(UserError, verify(without(1)), "1F0 needs 1UNSHARD before it");
  EXPECT_ERROR(UserError, verify(without(3)), "0UNSHARD brings what is there already");
  EXPECT_ERROR(UserError, verify(without(-1)), "0RESHARD is missing");
}

TEST(Transfers, LeaveRandomProgramsSoundAndTheirComputeAsItWas) {
  Dice dice(8);
  for (int trial = 0; trial < 400; ++trial) {
    SCOPED_TRACE(cat("trial ", trial));
    const Program before = random_lowered_program(dice);
    const Program after = add_transfers(before);
    EXPECT_NO_THROW(verify(before));
    EXPECT_NO_THROW(verify(after));
    for (int rank = 0; rank < before.ranks(); ++rank)
      EXPECT_EQ(without_transfers(after.actions[rank]), before.actions[rank]);
  }
}

TEST(Transfers, TravelWhileRanksComputeAndHoldFewBuffers) {
  for (const std::string_view kind : kinds()) {
    SCOPED_TRACE(kind);
    const Program program = generate({std::string(kind), 4, 16});
    Costs costs = unit_costs(program.stages());
    costs.latency = 0.9;
    EXPECT_DOUBLE_EQ(simulate(add_transfers(program), costs).makespan, simulate(program, costs).makespan);
    EXPECT_EQ(most_receives_open(add_transfers(program)),
              most_receives_open(add_transfers(generate({std::string(kind), 4, 64}))));
  }
}

TEST(SplitOpening, TakesTheForwardsThatNeedNoBackward) {
  const Phases phases = split_opening(add_transfers(generate({"1f1b", 2, 4})));
  EXPECT_EQ(cells(phases.opening.actions[0]), "0F0 0SEND_F0 0F1 0SEND_F1");
  EXPECT_EQ(cells(phases.opening.actions[1]), "1RECV_F0 1RECV_F1 1F0");
}

TEST(SplitOpening, IsClosedAndAsLargeAsItCanBe) {
  Dice dice(9);
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(cat("trial ", trial));
    const Program program = add_transfers(random_lowered_program(dice));
    const auto [opening, rest] = split_opening(program);
    std::set<Action> opened;
    Program joined = opening;
    for (int rank = 0; rank < program.ranks(); ++rank) {
      opened.insert(opening.actions[rank].begin(), opening.actions[rank].end());
      joined.actions[rank].insert(joined.actions[rank].end(), rest.actions[rank].begin(),
                                  rest.actions[rank].end());
      EXPECT_EQ(without_transfers(joined.actions[rank]), without_transfers(program.actions[rank]));
    }
    EXPECT_NO_THROW(verify(joined));

    const auto has_its_inputs = [&](const Action& forward) {
      return std::ranges::all_of(program.edges, [&](const Edge& edge) {
        return edge.to != forward.stage || opened.contains({Op::Forward, edge.from, forward.microbatch});
      });
    };
    for (const Action& action : opened) {
      const auto [op, stage, microbatch, peer, cargo] = action;
      const Action other_end{op == Op::SendForward ? Op::ReceiveForward : Op::SendForward, peer, microbatch,
                             stage};
      EXPECT_TRUE(op == Op::Forward ? has_its_inputs(action) : op == Op::Forget || opened.contains(other_end))
          << to_string(action);
    }
    for (const auto& actions : rest.actions) {
      const std::vector<Action> compute = without_transfers(actions);
      EXPECT_FALSE(!compute.empty() && compute[0].op == Op::Forward && has_its_inputs(compute[0]));
    }
  }
}

}  // namespace
}  // namespace fullbore::schedule
