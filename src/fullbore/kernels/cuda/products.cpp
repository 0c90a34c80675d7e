#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "fullbore/kernels/cuda/library.h"

namespace fullbore::kernels::cuda {
namespace {

// out = a b + term (or none), summed in fp32 and rounded once. The operands may be narrower than `out`.
void gemm(const Tensor& a, const Tensor& b, const Tensor& term, Tensor out) {
  const at::ScalarType type = out.scalar_type();
  const bool widens = type != a.scalar_type();
  if (!term.defined()) {
    widens ? at::mm_out(out, a, b, type) : at::mm_out(out, a, b);
    return;
  }
  // ATen first copies the term to the output, unless they are one object.
  const Tensor& start = term.const_data_ptr() == out.const_data_ptr() ? out : term;
  widens ? at::addmm_out(out, start, a, b, type) : at::addmm_out(out, start, a, b);
}

}  // namespace

void matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& out) {
  const auto& [bias, addend] = epilogue;
  if (a.numel() == 0 || b.numel() == 0) return reference_kernels().matmul(a, b, epilogue, out);
  if (!bias.defined()) return gemm(a, b, addend, out);
  if (!addend.defined() && out.scalar_type() == a.scalar_type()) return gemm(a, b, bias, out);

  // ATen hands cuBLAS one term, and a bias only in the type of the output.
  const Tensor sum = out.new_empty(out.sizes(), at::kFloat);
  gemm(a, b, {}, sum);
  Tensor result = out;
  addend.defined() ? at::add_out(result, sum.add_(bias), addend) : at::add_out(result, sum, bias);
}

}  // namespace fullbore::kernels::cuda
