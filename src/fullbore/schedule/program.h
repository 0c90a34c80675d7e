#pragma once

#include <compare>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

// A training step as data.
//
// A *stage* is a run of consecutive blocks on one rank. A *generator* lists each rank's compute actions.
// *Passes* rewrite that program: lowering makes every block a stage of its own, and others add what happens
// between the compute actions. The verifier, the simulator and the executor take a program at any of these
// levels.
namespace fullbore::schedule {

enum class Op : uint8_t {
  // Compute, from a generator.
  Forward,   // F
  Input,     // I: the input gradient. It closes one entry of the stage's weight-gradient queue.
  Weight,    // W: the weight gradient, from the oldest entry of that queue.
  Backward,  // B: I and its own W at once, past whatever waits in the queue.

  // Transfers between `stage` and `peer`. They are only posted: a rank waits when it computes on what
  // arrives.
  SendForward,
  ReceiveForward,
  SendBackward,
  ReceiveBackward,

  Forget,     // Drops what F saved, except the stage's inputs.
  Recompute,  // Runs F again from those inputs, and sends nothing.

  // Starts to sum over the replicas what the stage has accumulated: one microbatch's gradient, or, without a
  // microbatch, all that is left of the step's.
  Reduce,

  SwapIn,   // Starts to bring some cargo to the device. A rank waits when it computes on it.
  SwapOut,  // Lets it go.
};

// What need not be on the device, whole, between its uses.
enum class Cargo : uint8_t {
  None,
  Weights,      // Of a stage. Under ZeRO they are gathered.
  Gradient,     // Of a stage, while it adds up over the microbatches.
  Activations,  // Of a stage and microbatch, between F and I.
  Operands,     // Of a stage and microbatch, between I and W.
};

struct Action {
  Op op;
  int stage;
  int microbatch = -1;
  int peer = -1;  // The stage at the other end of a transfer.
  Cargo cargo = Cargo::None;

  auto operator<=>(const Action&) const = default;
};

// Activations go from one stage to a later one, and their gradients come back.
struct Edge {
  int from;
  int to;

  auto operator<=>(const Edge&) const = default;
};

struct Program {
  int microbatches = 0;
  std::vector<int> rank_of_stage;
  std::vector<Edge> edges;                   // Generators make a chain; an edge may also skip stages.
  std::vector<std::vector<Action>> actions;  // By rank, in the order in which they run.
  std::set<int> lookup_stages;               // They only look rows up, so their backward reads no weights.

  int ranks() const { return static_cast<int>(actions.size()); }
  int stages() const { return static_cast<int>(rank_of_stage.size()); }

  bool operator==(const Program&) const = default;
};

constexpr bool is_compute(Op op) { return op <= Op::Backward; }
constexpr bool is_send(Op op) { return op == Op::SendForward || op == Op::SendBackward; }
constexpr bool is_receive(Op op) { return op == Op::ReceiveForward || op == Op::ReceiveBackward; }
constexpr bool is_transfer(Op op) { return is_send(op) || is_receive(op); }
constexpr bool is_swap(Op op) { return op == Op::SwapIn || op == Op::SwapOut; }
constexpr bool computes_input_gradient(Op op) { return op == Op::Input || op == Op::Backward; }
constexpr bool computes_weight_gradient(Op op) { return op == Op::Weight || op == Op::Backward; }

// A program with no actions yet, in which each stage feeds the next.
Program empty_chain(std::vector<int> rank_of_stage, int ranks, int microbatches);

// In the notation of PyTorch's schedule files: 2F0, 2SEND_F0, 2REDUCE_GRAD, 2UNSHARD.
std::string to_string(const Action& action);

// The same, and in words: "2F0 (the forward of mlp.0 on microbatch 0)".
std::string describe(const Action& action, const std::string& stage_name);

}  // namespace fullbore::schedule
