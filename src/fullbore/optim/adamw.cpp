#include "fullbore/optim/adamw.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "fullbore/base/error.h"

namespace fullbore {
namespace {

using kernels::AdamWState;
using kernels::kTile;
using kernels::Moment;
using Version = ShardedWeights::Version;

// Cuts the state for some weights out of a buffer of bytes. Without a buffer it only counts them.
class Packing {
 public:
  Packing(const at::Tensor& weights, const AdamWOptions& options, at::Tensor buffer = {})
      : buffer_(std::move(buffer)), state_{.weights = weights} {
    const int64_t count = weights.numel();
    const bool shares = options.master == Master::Shared && weights.scalar_type() == at::kBFloat16;
    if (weights.scalar_type() != at::kFloat) state_.master = take(count, shares ? at::kShort : at::kFloat);
    for (Moment* moment : {&state_.first, &state_.second}) moment->values = take(count, options.moments);
    if (options.moments != at::kByte) return;
    for (Moment* moment : {&state_.first, &state_.second}) moment->scales = take(count / kTile, at::kFloat);
  }

  int64_t bytes() const { return bytes_; }
  AdamWState state() const { return state_; }

 private:
  at::Tensor take(int64_t count, at::ScalarType type) {
    const int64_t first = std::exchange(bytes_, bytes_ + count * static_cast<int64_t>(at::elementSize(type)));
    return buffer_.defined() ? buffer_.slice(0, first, bytes_).view(type) : at::Tensor();
  }

  at::Tensor buffer_;
  AdamWState state_;
  int64_t bytes_ = 0;
};

void copy_moment(const Moment& from, const Moment& to) {
  FULLBORE_ASSERT(from.values.scalar_type() == to.values.scalar_type(), "Moments in ",
                  from.values.scalar_type(), " for an optimizer with ", to.values.scalar_type());
  to.values.copy_(from.values);
  if (to.scales.defined()) to.scales.copy_(from.scales);
}

Moment host_copy(const Moment& moment) {
  const auto copy = [](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true)
                            : tensor;
  };
  return {copy(moment.values), copy(moment.scales)};
}

Moment without_tie_bits(Moment second) {
  if (second.scales.defined()) {
    second.values.bitwise_and_(kernels::kLargestCode);
  } else {
    second.values.abs_();
  }
  return second;
}

}  // namespace

AdamW::AdamW(ParameterStore& parameters, const AdamWOptions& options, const Runtime& runtime)
    : parameters_(parameters), options_(options), runtime_(runtime) {
  Packed* previous = nullptr;
  for (const HeldUnit& held : parameters.units()) {
    if (!held.gradient) continue;
    for (const Piece& piece : held.pieces) {
      Packed* packed = &states_[&piece];
      if (previous != nullptr) previous->next = packed;
      previous = packed;
    }
  }
}

void AdamW::write(HeldUnit& held, const Piece& piece, const PlainState& plain) {
  const at::Tensor weights = held.weights.at(piece.padded);
  held.weights.publish(Version::Settled);
  if (!held.gradient) {
    weights.copy_(plain.master);
    return;
  }
  Packed& packed = states_.at(&piece);
  if (packed.bytes.empty())
    packed.bytes = Swappable(weights.new_empty({Packing(weights, options_).bytes()}, at::kByte));
  const AdamWState state = Packing(weights, options_, packed.bytes.get().zero_()).state();
  if (plain.first.values.defined()) {
    copy_moment(plain.first, state.first);
    copy_moment(plain.second, state.second);
  }
  // Last, since it writes the tie bits.
  runtime_.optimizer_kernels.store_master(plain.master.to(runtime_.device), state);
  put_away(packed, Access::Write);
}

PlainState AdamW::read(HeldUnit& held, const Piece& piece) {
  const at::Tensor weights = held.weights.at(piece.padded);
  const at::Tensor master = weights.new_empty(weights.sizes(), at::kFloat);
  if (!held.gradient) return {.master = master.copy_(weights).cpu()};

  Packed& packed = states_.at(&piece);
  const AdamWState state = Packing(weights, options_, packed.bytes.get()).state();
  runtime_.optimizer_kernels.load_master(state, master);
  put_away(packed, Access::Read);
  return {master.cpu(), host_copy(state.first), without_tie_bits(host_copy(state.second))};
}

void AdamW::step(double lr, const Verdict& verdict) {
  if (!verdict.skip) {
    for_each_piece(Access::Write,
                   [&](HeldUnit&, const Piece& piece, const at::Tensor& gradient, const AdamWState& state) {
                     runtime_.optimizer_kernels.update(gradient, next_step(piece, lr, verdict), state);
                   });
    ++updates_;
  }
  for (HeldUnit& held : parameters_.units()) {
    if (!held.gradient) continue;
    held.gradient->clear();
    held.weights.publish(Version::Settled);
  }
}

void AdamW::prepare_previews() {
  for (HeldUnit& held : parameters_.units()) {
    if (held.gradient) held.weights.prepare_previews();
  }
}

void AdamW::preview(double lr, const Verdict& verdict) {
  FULLBORE_ASSERT(!verdict.skip, "A skipped step has nothing to preview");
  prepare_previews();
  for_each_piece(Access::Read, [&](HeldUnit& held, const Piece& piece, const at::Tensor& gradient,
                                   const AdamWState& state) {
    runtime_.optimizer_kernels.preview(gradient, next_step(piece, lr, verdict), state,
                                       held.weights.at(piece.padded, Version::Preview));
  });
  for (HeldUnit& held : parameters_.units()) {
    if (held.gradient) held.weights.publish(Version::Preview);
  }
}

void AdamW::for_each_piece(Access access, const Visit& visit) {
  parameters_.for_each_gradient([&](HeldUnit& held, ShardedGradient& gradient) {
    for (const Piece& piece : held.pieces) {
      Packed& packed = states_.at(&piece);
      packed.bytes.swap_in();
      if (packed.next != nullptr) packed.next->bytes.swap_in();
      visit(held, piece, gradient.at(piece.padded),
            Packing(held.weights.at(piece.padded), options_, packed.bytes.get()).state());
      put_away(packed, access);
    }
  });
}

void AdamW::put_away(Packed& packed, Access access) const {
  if (access == Access::Read) {
    packed.bytes.put_back();
  } else if (runtime_.offload.optimizer) {
    packed.bytes.swap_out(*runtime_.tier);
  }
}

kernels::AdamWStep AdamW::next_step(const Piece& piece, double lr, const Verdict& verdict) const {
  return {.lr = lr,
          .beta1 = options_.beta1,
          .beta2 = options_.beta2,
          .eps = options_.eps,
          .weight_decay = piece.parameter->spec().decays ? options_.weight_decay : 0,
          .number = updates_ + 1,
          .gradient_scale = verdict.gradient_scale};
}

}  // namespace fullbore
