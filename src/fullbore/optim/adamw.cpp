#include "fullbore/optim/adamw.h"

#include <utility>

#include "fullbore/base/error.h"

namespace fullbore {
namespace {

using kernels::AdamWState;
using kernels::kTile;
using kernels::Moment;

at::Tensor new_master(const at::Tensor& weights, Master master) {
  if (weights.scalar_type() == at::kFloat) return {};
  const bool shares = master == Master::Shared && weights.scalar_type() == at::kBFloat16;
  return weights.new_zeros(weights.sizes(), shares ? at::kShort : at::kFloat);
}

Moment new_moment(const at::Tensor& weights, at::ScalarType type) {
  Moment moment{.values = weights.new_zeros(weights.sizes(), type)};
  if (type == at::kByte) moment.scales = weights.new_zeros({weights.numel() / kTile}, at::kFloat);
  return moment;
}

Moment part_of(const Moment& flat, const Slot& slot) {
  Moment part{.values = slot.padded(flat.values)};
  if (flat.scales.defined())
    part.scales = flat.scales.narrow(0, slot.offset / kTile, slot.padded_size / kTile);
  return part;
}

AdamWState part_of(const AdamWState& flat, const Slot& slot) {
  return {.weights = slot.padded(flat.weights),
          .master = flat.master.defined() ? slot.padded(flat.master) : at::Tensor(),
          .first = part_of(flat.first, slot),
          .second = part_of(flat.second, slot)};
}

}  // namespace

AdamW::AdamW(const std::vector<Unit*>& units, const AdamWOptions& options, const Runtime& runtime)
    : options_(options), runtime_(runtime) {
  for (Unit* unit : units) {
    if (!unit->trainable()) continue;
    const at::Tensor& weights = unit->weights();
    states_.push_back({.unit = unit,
                       .flat = {.weights = weights,
                                .master = new_master(weights, options.master),
                                .first = new_moment(weights, options.moments),
                                .second = new_moment(weights, options.moments)}});
  }
}

void AdamW::set_master(const Parameter& parameter, const at::Tensor& values) {
  const AdamWState state = state_of(parameter);
  const at::Tensor padded = state.weights.new_zeros(state.weights.sizes(), at::kFloat);
  padded.narrow(0, 0, values.numel()).view(parameter.spec().shape).copy_(values);
  runtime_.optimizer_kernels.store_master(padded, state);
}

at::Tensor AdamW::master(const Parameter& parameter) const {
  const AdamWState state = state_of(parameter);
  const at::Tensor padded = state.weights.new_empty(state.weights.sizes(), at::kFloat);
  runtime_.optimizer_kernels.load_master(state, padded);
  return padded.narrow(0, 0, parameter.spec().numel()).view(parameter.spec().shape);
}

void AdamW::step(double lr, const Verdict& verdict) {
  const bool was_previewing = std::exchange(previewing_, false);
  for (const auto& [unit, flat, previewed] : states_) {
    if (was_previewing) unit->bind(unit->weights());
    if (verdict.skip) {
      unit->gradient().zero_();
      continue;
    }
    for (const Slot& slot : unit->slots()) {
      runtime_.optimizer_kernels.update(slot.padded(unit->gradient()), next_step(slot, lr, verdict),
                                        part_of(flat, slot));
    }
  }
  if (!verdict.skip) ++updates_;
}

void AdamW::prepare_previews() {
  for (auto& [unit, flat, previewed] : states_) {
    if (!previewed.defined()) previewed = flat.weights.new_zeros(flat.weights.sizes());
  }
}

void AdamW::preview(double lr, const Verdict& verdict) {
  FULLBORE_ASSERT(!verdict.skip, "A skipped step has nothing to preview");
  previewing_ = true;
  prepare_previews();
  for (const auto& [unit, flat, previewed] : states_) {
    for (const Slot& slot : unit->slots()) {
      runtime_.optimizer_kernels.preview(slot.padded(unit->gradient()), next_step(slot, lr, verdict),
                                         part_of(flat, slot), slot.padded(previewed));
    }
    unit->bind(previewed);
  }
}

std::vector<at::Tensor> AdamW::buffers() const {
  std::vector<at::Tensor> buffers;
  for (const auto& [unit, flat, previewed] : states_) {
    buffers.insert(buffers.end(), {flat.weights, flat.master, flat.first.values, flat.first.scales,
                                   flat.second.values, flat.second.scales, unit->gradient(), previewed});
  }
  std::erase_if(buffers, [](const at::Tensor& buffer) { return !buffer.defined(); });
  return buffers;
}

AdamWState AdamW::state_of(const Parameter& parameter) const {
  for (const UnitState& state : states_) {
    for (const Slot& slot : state.unit->slots()) {
      if (slot.parameter == &parameter) return part_of(state.flat, slot);
    }
  }
  throw InternalError(cat(parameter.spec().name, " is not trained on this rank"));
}

kernels::AdamWStep AdamW::next_step(const Slot& slot, double lr, const Verdict& verdict) const {
  const ParameterGroup& group = slot.parameter->spec().group;
  return {.lr = lr * group.lr_factor,
          .beta1 = options_.beta1,
          .beta2 = options_.beta2,
          .eps = options_.eps,
          .weight_decay = group.decays ? options_.weight_decay : 0,
          .number = updates_ + 1,
          .gradient_scale = verdict.gradient_scale};
}

}  // namespace fullbore
