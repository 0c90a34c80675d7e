#include "fullbore/schedule/verify.h"

#include <algorithm>
#include <deque>
#include <iomanip>
#include <map>
#include <set>

#include "fullbore/base/error.h"
#include "fullbore/schedule/dataflow.h"
#include "fullbore/schedule/swaps.h"

namespace fullbore::schedule {
namespace {

template <class... Parts>
[[noreturn]] void refuse(int rank, const Action& action, const Parts&... why) {
  throw UserError(cat("rank ", rank, ": ", to_string(action), " ", why...));
}

bool in_range(int value, int count) { return 0 <= value && value < count; }

void check_layout(const Program& program) {
  FULLBORE_REQUIRE(program.stages() > 0 && program.microbatches > 0,
                   "a schedule needs at least one stage and one microbatch");
  for (int stage = 0; stage < program.stages(); ++stage) {
    FULLBORE_REQUIRE(in_range(program.rank_of_stage[stage], program.ranks()), "stage ", stage, " is on rank ",
                     program.rank_of_stage[stage], ", but there are ", program.ranks(), " ranks");
  }
  std::set<Edge> seen;
  for (const Edge& edge : program.edges) {
    FULLBORE_REQUIRE(in_range(edge.from, edge.to) && edge.to < program.stages(), "the edge from stage ",
                     edge.from, " to stage ", edge.to, " must lead to a later one of the ", program.stages());
    FULLBORE_REQUIRE(seen.insert(edge).second, "the edge from stage ", edge.from, " to stage ", edge.to,
                     " is listed twice");
  }
}

// Follows each rank through its own list. All that can be wrong without regard to other ranks shows here.
class Ledger {
 public:
  Ledger(const Program& program, const Dataflow& flow)
      : program_(program),
        flow_(flow),
        stages_(program.stages(), Stage{.progress = std::vector<Progress>(program.microbatches)}),
        messages_(flow.messages()) {}

  void enter(int rank, const Action& action) {
    check_place(rank, action);
    if (is_swap(action.op)) return;
    if (action.op == Op::Reduce) {
      enter_reduction(rank, action);
    } else if (is_transfer(action.op)) {
      enter_transfer(rank, action);
    } else {
      enter_pass(rank, action);
      enter_messages(rank, action);
    }
  }

  void check_complete() const {
    const bool reduces = std::ranges::any_of(stages_, &Stage::reduced);
    for (int stage = 0; stage < program_.stages(); ++stage) {
      for (int microbatch = 0; microbatch < program_.microbatches; ++microbatch) {
        const Progress progress = stages_[stage].progress[microbatch];
        if (progress != Progress::Done) refuse_missing({next_op(progress), stage, microbatch});
        if (flow_.has_transfers()) check_sent(stage, microbatch);
      }
      if (reduces && !stages_[stage].reduced) refuse_missing({Op::Reduce, stage});
    }
  }

 private:
  // Of one microbatch on one stage.
  enum class Progress : uint8_t { Waiting, Saved, Forgotten, Recomputed, Queued, Done };

  struct Stage {
    std::vector<Progress> progress;
    std::deque<int> queue;  // Microbatches between I and W.
    bool reduced = false;
  };

  struct Message {
    bool computed = false;
    bool sent = false;
    bool received = false;
  };

  static Op next_op(Progress progress) {
    switch (progress) {
      case Progress::Waiting:
        return Op::Forward;
      case Progress::Forgotten:
        return Op::Recompute;
      case Progress::Queued:
        return Op::Weight;
      default:
        return Op::Input;
    }
  }

  static Progress progress_after(Op op) {
    switch (op) {
      case Op::Forward:
        return Progress::Saved;
      case Op::Forget:
        return Progress::Forgotten;
      case Op::Recompute:
        return Progress::Recomputed;
      case Op::Input:
        return Progress::Queued;
      default:
        return Progress::Done;
    }
  }

  static bool may_follow(Progress progress, Op op) {
    if (op == Op::Forget) return progress == Progress::Saved;
    return progress != Progress::Done && next_op(progress) == (op == Op::Backward ? Op::Input : op);
  }

  [[noreturn]] void refuse_missing(const Action& action) const {
    refuse(program_.rank_of_stage[action.stage], action, "is missing");
  }

  void check_place(int rank, const Action& action) const {
    if (!in_range(action.stage, program_.stages())) {
      refuse(rank, action, "names no stage: there are ", program_.stages());
    }
    if (program_.rank_of_stage[action.stage] != rank) {
      refuse(rank, action, "belongs on rank ", program_.rank_of_stage[action.stage]);
    }
    const bool for_whole_stage = action.microbatch == -1 && (action.op == Op::Reduce || is_swap(action.op));
    if (!for_whole_stage && !in_range(action.microbatch, program_.microbatches)) {
      refuse(rank, action, "names no microbatch: there are ", program_.microbatches);
    }
  }

  void enter_pass(int rank, const Action& action) {
    Stage& stage = stages_[action.stage];
    Progress& progress = stage.progress[action.microbatch];
    const Progress after = progress_after(action.op);
    if (!may_follow(progress, action.op)) {
      const bool repeated = progress >= after || (progress == Progress::Queued && action.op == Op::Backward);
      if (repeated) refuse(rank, action, "repeats work that is already done");
      const bool unforgotten = action.op == Op::Recompute && progress == Progress::Saved;
      const Op needed = unforgotten ? Op::Forget : next_op(progress);
      refuse(rank, action, "needs ", to_string({needed, action.stage, action.microbatch}), " before it");
    }
    progress = after;
    if (action.op == Op::Input) stage.queue.push_back(action.microbatch);
    if (action.op == Op::Weight) {
      if (stage.queue.front() != action.microbatch) {
        refuse(rank, action, "passes the older ", to_string({Op::Weight, action.stage, stage.queue.front()}));
      }
      stage.queue.pop_front();
    }
  }

  void enter_messages(int rank, const Action& action) {
    for (const Dataflow::Port& port : flow_.inputs(action)) {
      if (flow_.has_transfers() && port.remote && !messages_[port.message(action)].received) {
        refuse(rank, action, "needs a receive from stage ", port.peer, " before it");
      }
    }
    for (const Dataflow::Port& port : flow_.outputs(action)) messages_[port.message(action)].computed = true;
  }

  void enter_transfer(int rank, const Action& action) {
    const Dataflow::Port* port = flow_.port_of(action);
    if (port == nullptr) refuse(rank, action, "has no edge to stage ", action.peer);
    if (!port->remote) refuse(rank, action, "is a transfer within one rank");
    Message& message = messages_[port->message(action)];
    if (is_send(action.op) && !message.computed) refuse(rank, action, "comes before its data is computed");
    bool& posted = is_send(action.op) ? message.sent : message.received;
    if (posted) refuse(rank, action, "is posted twice");
    posted = true;
  }

  void enter_reduction(int rank, const Action& action) {
    Stage& stage = stages_[action.stage];
    if (stage.reduced) refuse(rank, action, "is started twice");
    if (action.microbatch >= 0) {
      if (stage.progress[action.microbatch] != Progress::Done)
        refuse(rank, action, "comes before its gradient");
      return;
    }
    if (std::ranges::count(stage.progress, Progress::Done) < program_.microbatches) {
      refuse(rank, action, "comes before the stage's last weight gradient");
    }
    stage.reduced = true;
  }

  void check_sent(int stage, int microbatch) const {
    for (const Op op : {Op::Forward, Op::Input}) {
      const Action producer{op, stage, microbatch};
      for (const Dataflow::Port& port : flow_.outputs(producer)) {
        if (port.remote && !messages_[port.message(producer)].sent) {
          refuse_missing({op == Op::Forward ? Op::SendForward : Op::SendBackward, stage, microbatch});
        }
      }
    }
  }

  const Program& program_;
  const Dataflow& flow_;
  std::vector<Stage> stages_;
  std::vector<Message> messages_;
};

// Each message is known to be sent once and received once, so the two ends of a channel are equally long.
void check_channels(const Program& program, const Dataflow& flow) {
  std::map<Dataflow::Channel, std::deque<Action>> sends;
  for (const auto& actions : program.actions) {
    for (const Action& action : actions) {
      if (is_send(action.op)) sends[flow.channel_of(action)].push_back(action);
    }
  }
  for (int rank = 0; rank < program.ranks(); ++rank) {
    for (const Action& action : program.actions[rank]) {
      if (!is_receive(action.op)) continue;
      const Dataflow::Channel channel = flow.channel_of(action);
      std::deque<Action>& unmatched = sends[channel];
      if (flow.message_of(unmatched.front()) != flow.message_of(action)) {
        refuse(rank, action, "would meet ", to_string(unmatched.front()), " of rank ", channel.first,
               ": receives must be posted in the order of the sends");
      }
      unmatched.pop_front();
    }
  }
}

void check_swaps(const Program& program, int rank, Cargo cargo) {
  const std::vector<Action>& actions = program.actions[rank];
  if (std::ranges::count(actions, cargo, &Action::cargo) == 0) return;
  std::set<Action> present;  // As the swaps that bring them.
  for (const Action& action : actions) {
    const Use use = use_of(cargo, action, program);
    if (use == Use::None && action.cargo != cargo) continue;
    const Action fetch = swap_for(Op::SwapIn, cargo, action);
    if (action.op == Op::SwapIn || use == Use::Creates) {
      if (!present.insert(fetch).second) refuse(rank, action, "brings what is there already");
    } else if (!present.contains(fetch)) {
      refuse(rank, action, "needs ", to_string(fetch), " before it");
    }
    if (action.op == Op::SwapOut || use == Use::Ends) present.erase(fetch);
  }
  if (!present.empty()) refuse(rank, swap_for(Op::SwapOut, cargo, *present.begin()), "is missing");
}

void check_progress(const Program& program, const Dataflow& flow) {
  constexpr size_t kMostRanksNamed = 8;
  const std::vector<int> ran = flow.run([](int, const Action&) { return true; });
  std::vector<std::string> stuck;
  for (int rank = 0; rank < program.ranks() && stuck.size() < kMostRanksNamed; ++rank) {
    if (ran[rank] == std::ssize(program.actions[rank])) continue;
    stuck.push_back(cat("rank ", rank, " waits at ", to_string(program.actions[rank][ran[rank]])));
  }
  FULLBORE_REQUIRE(stuck.empty(), "the schedule would deadlock: ", join(stuck));
}

}  // namespace

void verify(const Program& program) {
  check_layout(program);
  const Dataflow flow(program);
  Ledger ledger(program, flow);
  for (int rank = 0; rank < program.ranks(); ++rank) {
    for (const Action& action : program.actions[rank]) ledger.enter(rank, action);
  }
  ledger.check_complete();
  for (int rank = 0; rank < program.ranks(); ++rank) {
    for (const Cargo cargo : kCargoes) check_swaps(program, rank, cargo);
  }
  check_channels(program, flow);
  check_progress(program, flow);
}

void verify(const Program& program, const Costs& costs, double memory_limit) {
  verify(program);
  check(costs, program.stages());
  for (int rank = 0; rank < program.ranks(); ++rank) {
    double memory = 0;
    for (const Action& action : program.actions[rank]) {
      memory += memory_added(action, costs);
      if (memory <= with_rounding_room(memory_limit)) continue;
      refuse(rank, action, std::setprecision(12), "takes the memory to ", memory, ", past the limit of ",
             memory_limit);
    }
  }
}

}  // namespace fullbore::schedule
