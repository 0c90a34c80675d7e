#include "fullbore/schedule/passes.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "fullbore/base/error.h"
#include "fullbore/schedule/dataflow.h"

namespace fullbore::schedule {
namespace {

// How many messages of a channel have their receives posted beyond the one that the rank needs now.
constexpr size_t kReceivesAhead = 2;

void group_trailing_weights(std::vector<Action>& actions, const std::set<int>& tied) {
  auto first = actions.end();
  while (first != actions.begin() && std::prev(first)->op == Op::Weight) --first;
  std::ranges::stable_sort(first, actions.end(), std::greater<>(), [&](const Action& weight) {
    return std::pair(tied.contains(weight.stage), weight.stage);
  });
}

bool is_backward_of(const Action& backward, const Action& forward) {
  return forward.op == Op::Forward && computes_input_gradient(backward.op) &&
         forward.stage == backward.stage && forward.microbatch == backward.microbatch;
}

// The receiving end of a channel. The sender fixes the order of the receives, which need not be that of their
// use.
class Inbox {
 public:
  // Returns the message's place on the channel.
  size_t expect(const Action& receive) {
    receives_.push_back(receive);
    return receives_.size() - 1;
  }

  void will_use(size_t place) { uses_.push_back(place); }

  void open(std::vector<Action>& actions) {
    for (size_t use = 0; use < kReceivesAhead; ++use) look_ahead(actions);
  }

  // Posts whatever one more use needs.
  void look_ahead(std::vector<Action>& actions) {
    if (uses_served_ == uses_.size()) return;
    for (const size_t place = uses_[uses_served_++]; posted_ <= place;)
      actions.push_back(receives_[posted_++]);
  }

 private:
  std::vector<Action> receives_;
  std::vector<size_t> uses_;
  size_t posted_ = 0;
  size_t uses_served_ = 0;
};

using Inboxes = std::vector<std::map<int, Inbox>>;  // By receiving rank, then by sending rank.

Inboxes plan_inboxes(const Program& program, const Dataflow& flow) {
  Inboxes inboxes(program.ranks());
  std::vector<size_t> place_of_message(flow.messages());
  flow.run([&](int rank, const Action& action) {
    const Op receive = action.op == Op::Forward ? Op::ReceiveForward : Op::ReceiveBackward;
    for (const Dataflow::Port& port : flow.inputs(action)) {
      if (!port.remote) continue;
      inboxes[rank][program.rank_of_stage[port.peer]].will_use(place_of_message[port.message(action)]);
    }
    for (const Dataflow::Port& port : flow.outputs(action)) {
      if (!port.remote) continue;
      Inbox& inbox = inboxes[program.rank_of_stage[port.peer]][rank];
      place_of_message[port.message(action)] =
          inbox.expect({receive, port.peer, action.microbatch, action.stage});
    }
    return true;
  });
  return inboxes;
}

}  // namespace

Program lower(const Program& program, const std::vector<int>& stage_of_block, const std::set<int>& tied) {
  FULLBORE_ASSERT(!stage_of_block.empty() && std::ranges::is_sorted(stage_of_block) &&
                      stage_of_block.front() >= 0 && stage_of_block.back() < program.stages(),
                  "blocks must go to the ", program.stages(), " stages in order, not to ",
                  join(stage_of_block));
  std::vector<std::vector<int>> blocks_of_stage(program.stages());
  std::vector<int> rank_of_block;
  for (const int stage : stage_of_block) {
    blocks_of_stage[stage].push_back(static_cast<int>(rank_of_block.size()));
    rank_of_block.push_back(program.rank_of_stage[stage]);
  }

  Program lowered = empty_chain(std::move(rank_of_block), program.ranks(), program.microbatches);
  for (int rank = 0; rank < program.ranks(); ++rank) {
    std::vector<Action>& actions = lowered.actions[rank];
    for (const Action& action : program.actions[rank]) {
      FULLBORE_ASSERT(is_compute(action.op), "lowering is the first pass, but met ", to_string(action));
      const std::vector<int>& blocks = blocks_of_stage[action.stage];
      for (const int block : blocks) actions.push_back({action.op, block, action.microbatch});
      if (action.op != Op::Forward) std::reverse(actions.end() - std::ssize(blocks), actions.end());
    }
    group_trailing_weights(actions, tied);
  }
  return lowered;
}

Program join_backward(Program program, const std::set<int>& stages) {
  for (std::vector<Action>& actions : program.actions) {
    std::erase_if(actions, [&](const Action& action) {
      return action.op == Op::Weight && stages.contains(action.stage);
    });
    for (Action& action : actions) {
      if (action.op == Op::Input && stages.contains(action.stage)) action.op = Op::Backward;
    }
  }
  return program;
}

Program add_recomputation(Program program) {
  for (std::vector<Action>& actions : program.actions) {
    std::vector<Action> rewritten;
    for (size_t i = 0; i < actions.size(); ++i) {
      const Action& action = actions[i];
      if (computes_input_gradient(action.op) && !(i > 0 && is_backward_of(action, actions[i - 1]))) {
        rewritten.push_back({Op::Recompute, action.stage, action.microbatch});
      }
      rewritten.push_back(action);
      if (action.op == Op::Forward && !(i + 1 < actions.size() && is_backward_of(actions[i + 1], action))) {
        rewritten.push_back({Op::Forget, action.stage, action.microbatch});
      }
    }
    actions = std::move(rewritten);
  }
  return program;
}

Program add_reductions(Program program, bool each_microbatch) {
  std::vector<int> gradients(program.stages());
  for (std::vector<Action>& actions : program.actions) {
    std::vector<Action> rewritten;
    for (const Action& action : actions) {
      rewritten.push_back(action);
      if (!computes_weight_gradient(action.op)) continue;
      if (++gradients[action.stage] == program.microbatches) {
        rewritten.push_back({Op::Reduce, action.stage});
      } else if (each_microbatch) {
        rewritten.push_back({Op::Reduce, action.stage, action.microbatch});
      }
    }
    actions = std::move(rewritten);
  }
  return program;
}

Program add_transfers(Program program) {
  const Dataflow flow(program);
  FULLBORE_ASSERT(!flow.has_transfers(), "the program already has its transfers");
  Inboxes inboxes = plan_inboxes(program, flow);
  for (int rank = 0; rank < program.ranks(); ++rank) {
    std::vector<Action> rewritten;
    for (auto& [sender, inbox] : inboxes[rank]) inbox.open(rewritten);
    for (const Action& action : program.actions[rank]) {
      for (const Dataflow::Port& port : flow.inputs(action)) {
        if (port.remote) inboxes[rank][program.rank_of_stage[port.peer]].look_ahead(rewritten);
      }
      rewritten.push_back(action);
      const Op send = action.op == Op::Forward ? Op::SendForward : Op::SendBackward;
      for (const Dataflow::Port& port : flow.outputs(action)) {
        if (port.remote) rewritten.push_back({send, action.stage, action.microbatch, port.peer});
      }
    }
    program.actions[rank] = std::move(rewritten);
  }
  return program;
}

Phases split_opening(const Program& with_transfers) {
  const Dataflow flow(with_transfers);
  std::vector<bool> sent_in_opening(flow.messages());
  const std::vector<int> ran = flow.run([&](int, const Action& action) {
    if (action.op == Op::SendForward) sent_in_opening[flow.message_of(action)] = true;
    return action.op == Op::Forward || action.op == Op::Forget || is_transfer(action.op) ||
           action.cargo == Cargo::Weights || action.cargo == Cargo::Activations;
  });

  // A receive goes where its send is. Those sends begin their channels, so no channel's order changes.
  Phases phases{with_transfers, with_transfers};
  for (int rank = 0; rank < with_transfers.ranks(); ++rank) {
    phases.opening.actions[rank].clear();
    phases.rest.actions[rank].clear();
    for (int i = 0; const Action& action : with_transfers.actions[rank]) {
      const bool opens = is_receive(action.op) ? sent_in_opening[flow.message_of(action)] : i < ran[rank];
      (opens ? phases.opening : phases.rest).actions[rank].push_back(action);
      ++i;
    }
  }
  return phases;
}

Program keep_forwards(const Phases& phases) {
  Program forwards = phases.opening;
  for (int rank = 0; rank < forwards.ranks(); ++rank) {
    std::vector<Action>& actions = forwards.actions[rank];
    actions.insert(actions.end(), phases.rest.actions[rank].begin(), phases.rest.actions[rank].end());
    std::erase_if(actions, [](const Action& action) { return action.op != Op::Forward; });
  }
  return forwards;
}

std::optional<Action> first_reordered_gradient(const Program& program) {
  std::vector<int> gradients(program.stages());
  for (const std::vector<Action>& actions : program.actions) {
    for (const Action& action : actions) {
      if (computes_weight_gradient(action.op) && action.microbatch != gradients[action.stage]++)
        return action;
    }
  }
  return std::nullopt;
}

}  // namespace fullbore::schedule
