#include "fullbore/schedule/swaps.h"

#include <vector>

namespace fullbore::schedule {
namespace {

struct Visit {
  Action fetch;
  size_t first;  // Places in the rank's list.
  size_t last;
  bool creates;
  bool ends;
};

std::vector<Visit> visits_of(Cargo cargo, const std::vector<Action>& actions, const Program& program) {
  std::vector<Visit> visits;
  for (size_t place = 0; place < actions.size(); ++place) {
    const Use use = use_of(cargo, actions[place], program);
    if (use == Use::None) continue;
    const Action fetch = swap_for(Op::SwapIn, cargo, actions[place]);
    if (visits.empty() || visits.back().fetch != fetch)
      visits.push_back({.fetch = fetch, .first = place, .creates = use == Use::Creates});
    visits.back().last = place;
    visits.back().ends = use == Use::Ends;
  }
  return visits;
}

std::vector<Action> with_swaps(const std::vector<Action>& actions, const std::vector<Visit>& visits) {
  std::vector<Action> rewritten;
  size_t copied = 0;
  const auto copy_up_to = [&](size_t end) {
    while (copied < end) rewritten.push_back(actions[copied++]);
  };
  // What would be fetched again as soon as it has left stays.
  const auto stays = [&](size_t k) {
    return k + 2 < visits.size() && visits[k + 2].fetch == visits[k].fetch;
  };
  const auto fetch = [&](size_t k) {
    if (k < visits.size() && !visits[k].creates && !(k >= 2 && stays(k - 2)))
      rewritten.push_back(visits[k].fetch);
  };

  for (size_t k = 0; k < visits.size(); ++k) {
    const Visit& visit = visits[k];
    copy_up_to(visit.first);
    if (k == 0) fetch(0);
    fetch(k + 1);
    copy_up_to(visit.last + 1);
    if (!visit.ends && !stays(k)) rewritten.push_back(swap_for(Op::SwapOut, visit.fetch.cargo, visit.fetch));
  }
  copy_up_to(actions.size());
  return rewritten;
}

}  // namespace

Use use_of(Cargo cargo, const Action& action, const Program& program) {
  const Op op = action.op;
  switch (cargo) {
    case Cargo::Weights:
      if (op == Op::Forward || op == Op::Recompute) return Use::Needs;
      return computes_input_gradient(op) && !program.lookup_stages.contains(action.stage) ? Use::Needs
                                                                                          : Use::None;
    case Cargo::Gradient:
      return computes_weight_gradient(op) || op == Op::Reduce ? Use::Needs : Use::None;
    case Cargo::Activations:
      if (op == Op::Forward) return Use::Creates;
      if (op == Op::Forget || op == Op::Recompute) return Use::Needs;
      return computes_input_gradient(op) ? Use::Ends : Use::None;
    case Cargo::Operands:
      if (op == Op::Input) return Use::Creates;
      return op == Op::Weight ? Use::Ends : Use::None;
    case Cargo::None:
      break;
  }
  return Use::None;
}

Action swap_for(Op op, Cargo cargo, const Action& user) {
  const bool of_microbatch = cargo == Cargo::Activations || cargo == Cargo::Operands;
  return {.op = op, .stage = user.stage, .microbatch = of_microbatch ? user.microbatch : -1, .cargo = cargo};
}

Program add_swaps(Program program, Cargo cargo) {
  for (std::vector<Action>& actions : program.actions)
    actions = with_swaps(actions, visits_of(cargo, actions, program));
  return program;
}

}  // namespace fullbore::schedule
