#include "fullbore/engine/planner/footprint.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <ranges>
#include <utility>

#include "fullbore/memory/tier.h"

namespace fullbore::planner {
namespace {

using schedule::Action;
using schedule::Cargo;
using schedule::Op;

constexpr size_t kPendingReductions = 2;  // See ParameterStore.
constexpr double kStreamedPieces = 3;     // Of offloaded state: the last, this one and the next.
constexpr double kMessagesUnderWay = 8;   // Posted receives and unfinished sends.
// The rows of a table's gradient grow by doubling, are copied out, arrive, and are summed.
constexpr double kCopiesOfRows = 4;

struct Level {
  double now = 0;
  double peak = 0;

  void add(double bytes) {
    now += bytes;
    peak = std::max(peak, now);
  }
};

// The pool of a CPU keeps each freed buffer for the next of that size, so its sizes peak one by one. All
// activations count as one size here, since they come in the same few. A GPU's allocator splits and joins.
class Ledger {
 public:
  void add_activations(double bytes) {
    activations_.add(bytes);
    all_.add(bytes);
  }

  // Of a negative size, to give one back.
  void add_buffer(double bytes) {
    buffers_[std::abs(bytes)].add(bytes);
    all_.add(bytes);
  }

  void add_to_tier(double bytes) { tier_.add(bytes); }

  Footprint peak(bool by_size) const {
    double sum = activations_.peak;
    for (const Level& level : buffers_ | std::views::values) sum += level.peak;
    return {by_size ? sum : all_.peak, tier_.peak};
  }

 private:
  Level activations_;
  std::map<double, Level> buffers_;
  Level all_;
  Level tier_;
};

// Does to a ledger what the executor does to memory.
class Walk {
 public:
  Walk(std::span<const Load> blocks, const Setup& setup) : blocks_(blocks), options_(setup.options) {
    for (const Load& load : blocks) {
      const Holding held = holding_of(load, options_);
      units_.push_back({.gathered = held.gathered * setup.value_bytes(),
                        .accumulator = load.matrices > 0 ? held.whole * sizeof(float) : 0,
                        .sum = held.gradient * sizeof(float)});
    }
  }

  const Ledger& ledger() const { return ledger_; }

  void follow(const Action& action) {
    const Load& load = blocks_[action.stage];
    UnitBuffers& unit = units_[action.stage];
    switch (action.op) {
      case Op::Forward:
        return ledger_.add_activations(load.saved);
      case Op::Forget:
        return ledger_.add_activations(load.input - load.saved);
      case Op::Recompute:
        return ledger_.add_activations(load.saved - load.input);
      case Op::Input:
        ledger_.add_activations(load.passing);
        return ledger_.add_activations(load.deferred - load.saved - load.passing);
      case Op::Weight:
        accumulate(unit);
        return ledger_.add_activations(-load.deferred);
      case Op::Backward:
        accumulate(unit);
        ledger_.add_activations(load.passing);
        return ledger_.add_activations(-load.saved - load.passing);
      case Op::Reduce:
        return reduce(unit, /*last=*/action.microbatch < 0);
      case Op::SwapIn:
      case Op::SwapOut:
        return swap(action.cargo, load, unit, action.op == Op::SwapIn ? 1 : -1);
      default:
        return;
    }
  }

 private:
  // In bytes. See ShardedGradient.
  struct UnitBuffers {
    double gathered;
    double accumulator;
    double sum;
    bool has_accumulator = false;
    bool has_sum = false;
  };

  void accumulate(UnitBuffers& unit) {
    if (!std::exchange(unit.has_accumulator, true)) ledger_.add_buffer(unit.accumulator);
  }

  void reduce(UnitBuffers& unit, bool last) {
    unit.has_accumulator = false;
    const bool in_place = !unit.has_sum && unit.sum == unit.accumulator;
    if (!unit.has_sum && (unit.accumulator > 0 || last)) {
      unit.has_sum = true;
      if (!in_place) ledger_.add_buffer(unit.sum);
    }
    pending_.push_back(in_place ? 0 : unit.accumulator);
    if (pending_.size() <= kPendingReductions) return;
    ledger_.add_buffer(-pending_.front());
    pending_.pop_front();
  }

  // The sign is that of the change on the device.
  void swap(Cargo cargo, const Load& load, const UnitBuffers& unit, double sign) {
    if (cargo == Cargo::Weights) return ledger_.add_buffer(sign * unit.gathered);
    if (cargo == Cargo::Gradient) {
      for (const double bytes : {unit.has_accumulator ? unit.accumulator : 0, unit.has_sum ? unit.sum : 0}) {
        ledger_.add_buffer(sign * bytes);
        ledger_.add_to_tier(-sign * bytes);
      }
      return;
    }
    if (cargo == Cargo::Operands && !options_.offload.deferred) return;
    const double kept = options_.schedule.recompute ? load.input : load.saved;
    const double bytes = cargo == Cargo::Operands ? load.deferred : kept;
    ledger_.add_activations(sign * bytes);
    ledger_.add_to_tier(-sign * bytes);
  }

  std::span<const Load> blocks_;
  const EngineOptions& options_;
  std::vector<UnitBuffers> units_;  // By block.
  std::deque<double> pending_;      // The accumulators that are being reduced.
  Ledger ledger_;
};

// For tokens that are drawn evenly. Text uses fewer rows.
double bytes_of_rows(const Setup& setup, const Workload& workload) {
  const double rows = (workload.total.tables + workload.tied) / workload.hidden;
  const auto used_by = [&](int microbatches) {
    return -rows * std::expm1(-microbatches * workload.tokens / setup.options.layout.tp / rows);
  };
  const int step = setup.options.microbatches;
  const int between_reductions = setup.options.sharding.each_microbatch ? 1 : step;
  return (kCopiesOfRows * used_by(between_reductions) + used_by(step)) * workload.hidden * sizeof(float);
}

}  // namespace

Footprint lasting_footprint(const Load& load, const Setup& setup) {
  const Holding held = holding_of(load, setup.options);
  const double weights = held.working * setup.value_bytes();
  const double state = held.state * setup.state_bytes();
  if (!setup.options.offload.optimizer) return {weights + state, 0};
  return {weights + std::min(state, kStreamedPieces * Piece::kMaxSize * setup.state_bytes()), state};
}

Footprint checkpoint_footprint(const Load& load, const Hardware& hardware, const Setup& setup) {
  const EngineOptions& options = setup.options;
  if (options.offload.optimizer) return {};
  const double bytes =
      holding_of(load, options).shard * (sizeof(float) + 2.0 * at::elementSize(options.adamw.moments));
  if (!hardware.gpus) return {.device = bytes};
  return {.tier = hardware.tier_memory > 0 ? bytes : 0};  // Or nothing is known of the host's memory.
}

Footprint passing_footprint(std::span<const Action> actions, std::span<const Load> blocks,
                            const Hardware& hardware, const Setup& setup, const Workload& workload) {
  Walk walk(blocks, setup);
  for (const Action& action : actions) walk.follow(action);
  Footprint footprint = walk.ledger().peak(/*by_size=*/!hardware.gpus);

  const auto embeds = [](const Action& action) { return action.stage == 0; };
  if (std::ranges::any_of(actions, embeds)) footprint.device += bytes_of_rows(setup, workload);
  if (setup.options.layout.pp > 1) footprint.device += kMessagesUnderWay * blocks.back().input;
  footprint.device += std::min<double>(footprint.tier, Tier::kMaxBacklogBytes);
  return footprint;
}

}  // namespace fullbore::planner
