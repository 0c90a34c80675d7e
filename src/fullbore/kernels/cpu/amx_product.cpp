#include "fullbore/kernels/cpu/amx_product.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/from_blob.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "fullbore/kernels/cpu/parallel.h"
#include "fullbore/kernels/cpu/simd/range.h"
#include "fullbore/kernels/cpu/simd/scratch.h"

// ATen has no operator that takes bf16 to fp32 on a CPU. These are null in a libtorch without MKL.
extern "C" {
[[gnu::weak]] void cblas_gemm_bf16bf16f32(int layout, int a_order, int b_order, int m, int n, int k,
                                          float alpha, const void* a, int a_stride, const void* b,
                                          int b_stride, float beta, float* c, int c_stride);
[[gnu::weak]] int MKL_Set_Num_Threads_Local(int threads);  // NOLINT(readability-identifier-naming)
}

namespace fullbore::kernels::cpu {
namespace {

constexpr int kCblasRowMajor = 101;
constexpr int kCblasAsItIs = 111;
constexpr int kCblasTransposed = 112;
// MKL gets one patch of the output at a time, on one thread, so the number of threads changes no bit.
constexpr int64_t kPatchSide = 256;

bool cpu_has_amx() {
#if defined(__x86_64__)
  constexpr unsigned kAmxBf16 = 1U << 22;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & kAmxBf16) != 0;
#else
  return false;
#endif
}

struct BlasOperand {
  explicit BlasOperand(const Tensor& matrix) : data(matrix.const_data_ptr()) {
    const int inner = matrix.stride(1) == 1 || matrix.size(1) == 1 ? 1 : 0;
    order = inner == 1 ? kCblasAsItIs : kCblasTransposed;
    stride = static_cast<int>(std::max(matrix.stride(1 - inner), matrix.size(inner)));
  }

  const void* data;
  int order;
  int stride;
};

// It lasts until the thread's next kernel.
Tensor multiply_patch(const Tensor& a, const Tensor& b) {
  const auto [sums] = scratch(a.size(0) * b.size(1));
  const BlasOperand left(a), right(b);
  const auto columns = static_cast<int>(b.size(1));
  const int threads_before = MKL_Set_Num_Threads_Local(1);
  cblas_gemm_bf16bf16f32(kCblasRowMajor, left.order, right.order, static_cast<int>(a.size(0)), columns,
                         static_cast<int>(a.size(1)), 1, left.data, left.stride, right.data, right.stride, 0,
                         sums, columns);
  MKL_Set_Num_Threads_Local(threads_before);
  return at::from_blob(sums, {a.size(0), b.size(1)}, at::kFloat);
}

}  // namespace

bool has_amx_product() { return cblas_gemm_bf16bf16f32 != nullptr && MKL_Set_Num_Threads_Local != nullptr; }

bool prefers_amx_product(const Tensor& a, const Tensor& b) {
  static const bool is_fast = has_amx_product() && cpu_has_amx();
  return is_fast && a.scalar_type() == at::kBFloat16 && b.scalar_type() == at::kBFloat16 && a.numel() > 0;
}

void amx_product(const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& out) {
  const int64_t across = ceil_div(out.size(1), kPatchSide);
  parallel_for(ceil_div(out.size(0), kPatchSide) * across, 1, [&](int64_t begin, int64_t end) {
    const at::AutoDispatchBelowADInplaceOrView without_autograd;
    for (int64_t i = begin; i < end; ++i) {
      const Range rows = Range{0, out.size(0)}.piece(i / across * kPatchSide, kPatchSide);
      const Range columns = Range{0, out.size(1)}.piece(i % across * kPatchSide, kPatchSide);
      const auto rows_of = [&](const Tensor& x) { return x.slice(0, rows.begin, rows.end); };
      const auto columns_of = [&](const Tensor& x) { return x.slice(-1, columns.begin, columns.end); };
      const Tensor sums = multiply_patch(rows_of(a), columns_of(b));
      if (epilogue.bias.defined()) sums.add_(columns_of(epilogue.bias));
      if (epilogue.addend.defined()) sums.add_(rows_of(columns_of(epilogue.addend)));
      rows_of(columns_of(out)).copy_(sums);
    }
  });
}

}  // namespace fullbore::kernels::cpu
