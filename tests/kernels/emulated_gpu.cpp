#include "kernels/emulated_gpu.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <utility>

#include "fullbore/kernels/cuda/fused_layers.h"
#include "fullbore/kernels/cuda/fused_optimizer.h"

namespace fullbore::kernels::cuda {
namespace {

struct OnThisThread {
  template <class Kernel>
  static void launch(const Kernel& kernel, at::Device /*device*/) {
    emulate(kernel);
  }
};

// cuBLAS, from 16-bit operands to fp32

Tensor& widening_addmm(const Tensor& start, const Tensor& a, const Tensor& b, at::ScalarType type,
                       const at::Scalar& beta, const at::Scalar& alpha, Tensor& out) {
  TORCH_CHECK(a.dtype() == b.dtype() && type == at::kFloat && out.scalar_type() == type);
  TORCH_CHECK(start.dim() == 2 && (start.scalar_type() == type || start.dtype() == a.dtype()));
  out.copy_(at::addmm(start.to(type), a.to(type), b.to(type), beta, alpha));
  return out;
}

Tensor& widening_mm(const Tensor& a, const Tensor& b, at::ScalarType type, Tensor& out) {
  return widening_addmm(out, a, b, type, 0, 1, out);
}

// Flash attention. Its arguments come on a stack, since releases of torch add to them.

std::vector<int64_t> flash_calls;

class FlashCall {
 public:
  FlashCall(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      : schema_(op.schema()), arguments_(torch::jit::pop(*stack, schema_.arguments().size())) {
    const Tensor query = tensor("query");
    TORCH_CHECK(query.element_size() == 2 && query.size(-1) % 8 == 0 && query.size(-1) <= 256);
    TORCH_CHECK(argument("is_causal").toBool() && argument("dropout_p").toDouble() == 0);
    const Tensor borders = tensor("cum_seq_q");
    TORCH_CHECK(query.dim() == (borders.defined() ? 3 : 4));
    if (borders.defined()) {
      TORCH_CHECK(borders.scalar_type() == at::kInt && borders.equal(tensor("cum_seq_k")));
      TORCH_CHECK(borders.diff().max().item<int>() <= argument("max_q").toInt());
      TORCH_CHECK(borders.diff().max().item<int>() <= argument("max_k").toInt());
      borders_ = borders;
    }
    flash_calls.push_back(is_packed() ? borders.numel() - 1 : query.size(0));
  }

  bool is_packed() const { return borders_.defined(); }

  Tensor tensor(const char* name) const {
    return argument(name).isNone() ? Tensor() : argument(name).toTensor();
  }

  // Calls work(attention, part, sums) for all rows or for each document. part(x) is its [B, S, heads, D], and
  // sums(x) its [B, heads, S].
  template <class Work>
  void for_sequences(const Work& work) const {
    const c10::IValue& reach = argument("window_size_left");
    const Attention attention{.scale = static_cast<float>(argument("scale").toDouble()),
                              .window = reach.isNone() ? 0 : reach.toInt() + 1};
    if (!is_packed()) return work(attention, std::identity(), std::identity());
    for (int64_t i = 1; i < borders_.numel(); ++i) {
      const auto begin = borders_[i - 1].item<int>(), end = borders_[i].item<int>();
      work(
          attention, [&](const Tensor& x) { return x.slice(0, begin, end).unsqueeze(0); },
          [&](const Tensor& x) { return x.slice(1, begin, end).unsqueeze(0); });
    }
  }

 private:
  const c10::IValue& argument(const char* name) const {
    return arguments_[schema_.argumentIndexWithName(name).value()];
  }

  const c10::FunctionSchema& schema_;
  std::vector<c10::IValue> arguments_;
  Tensor borders_;
};

void flash_forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const FlashCall call(op, stack);
  const Tensor query = call.tensor("query"), key = call.tensor("key"), value = call.tensor("value");
  const Tensor out = at::full_like(query, NAN);
  const Tensor all_sums = at::full_like(query.select(-1, 0).mT().contiguous(), NAN, at::kFloat);
  call.for_sequences([&](const Attention& attention, const auto& part, const auto& sums) {
    reference_kernels().attend({part(query), part(key), part(value)}, attention, part(out), sums(all_sums));
  });
  torch::jit::push(*stack, out, all_sums, at::empty(2), at::empty({}), at::empty(0));
}

void flash_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const FlashCall call(op, stack);
  const Tensor query = call.tensor("query"), key = call.tensor("key"), value = call.tensor("value");
  const Tensor all_sums = call.tensor("logsumexp");
  // The real one reads its memory without a look at it.
  TORCH_CHECK(all_sums.is_contiguous() && all_sums.sizes() == query.select(-1, 0).mT().sizes());
  const QueryKeyValue grads{at::full_like(query, NAN), at::full_like(key, NAN), at::full_like(value, NAN)};
  call.for_sequences([&](const Attention& attention, const auto& part, const auto& sums) {
    reference_kernels().attend_backward(
        {part(query), part(key), part(value)}, attention, part(call.tensor("out")), sums(all_sums),
        part(call.tensor("grad_out")), {part(grads.query), part(grads.key), part(grads.value)});
  });
  torch::jit::push(*stack, grads.query, grads.key, grads.value);
}

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("mm.dtype_out", widening_mm);
  library.impl("addmm.dtype_out", widening_addmm);
  library.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<flash_forward>());
  library.impl("_flash_attention_backward", torch::CppFunction::makeFromBoxedFunction<flash_backward>());
}

}  // namespace

const BackEnd& emulated() {
  static const BackEnd kEmulated{FusedLayers<OnThisThread>::table(), FusedOptimizer<OnThisThread>::table()};
  return kEmulated;
}

std::vector<int64_t> take_flash_calls() { return std::exchange(flash_calls, {}); }

}  // namespace fullbore::kernels::cuda
