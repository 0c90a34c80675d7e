#include <ATen/Parallel.h>

#include <cmath>

#include "fullbore/base/error.h"
#include "fullbore/kernels/cpu/amx_product.h"
#include "kernels/oracle.h"
#include "support/errors.h"

namespace fullbore::kernels {
namespace {

struct ProductShape {
  int64_t m, k, n;
};

Tensor operand(int64_t rows, int64_t columns, at::ScalarType type, bool transposed) {
  return transposed ? normal({columns, rows}, type).t() : normal({rows, columns}, type);
}

Tensor product(const Kernels& kernels, const Tensor& a, const Tensor& b, const Epilogue& epilogue = {}) {
  Tensor out = blank({a.size(0), b.size(1)});
  kernels.matmul(a, b, epilogue, out);
  return out;
}

// Every epilogue, on one pair of operands.
void verify_product(const Tensor& a, const Tensor& b) {
  const Tensor bias = normal({b.size(1)}, a.scalar_type());
  const Tensor addend = normal({a.size(0), b.size(1)}, a.scalar_type());
  const Tensor sum = exact(a).mm(exact(b));
  verify(
      [&](const Kernels& kernels) {
        const Tensor full = blank_like(addend);
        kernels.matmul(a, b, {.bias = bias, .addend = addend}, full);
        const Tensor accumulator = addend.to(at::kFloat, false, /*copy=*/true);
        kernels.matmul(a, b, {.addend = accumulator}, accumulator);
        return Tensors{product(kernels, a, b), full, accumulator};
      },
      {sum, sum + exact(bias) + exact(addend), sum + exact(addend)});
}

TEST(Matmul, HandlesEveryTypeAndOrientation) {
  for (const auto type : kTypes) {
    for (const auto [m, k, n] :
         {ProductShape{1, 1, 1}, {5, 1, 3}, {1, 9, 17}, {23, 37, 1}, {13, 70, 64}, {59, 131, 83}}) {
      for (const int way : {0, 1, 2, 3}) {
        SCOPED_TRACE(cat(type, " ", m, "x", k, "x", n, ", way ", way));
        verify_product(operand(m, k, type, way / 2 == 1), operand(k, n, type, way % 2 == 1));
      }
    }
  }
}

TEST(Matmul, HandlesSizesPastEachLevelOfBlocking) {
  for (const auto [m, k, n] :
       {ProductShape{1031, 20, 19}, {7, 1100, 1091}, {8, 650, 1152}, {1030, 701, 5}, {3, 5, 50257}}) {
    for (const bool transposed : {false, true}) {
      SCOPED_TRACE(cat(m, "x", k, "x", n, ", transposed ", transposed));
      const auto type = transposed ? at::kBFloat16 : at::kFloat;
      verify_product(operand(m, k, type, transposed), operand(k, n, type, !transposed));
    }
  }
}

TEST(Matmul, HandlesEmptyOperands) {
  for (const auto [m, k, n] :
       {ProductShape{0, 4, 5}, {4, 0, 5}, {7, 0, 64}, {4, 5, 0}, {13, 0, 130}, {0, 0, 0}}) {
    for (const int way : {0, 1, 2, 3}) {
      for (const auto type : {at::kFloat, at::kBFloat16})
        verify_product(operand(m, k, type, way / 2 == 1), operand(k, n, type, way % 2 == 1));
    }
  }
}

TEST(Matmul, TakesSlicesOfWiderMatrices) {
  const Tensor wide = normal({40, 90}, at::kBFloat16);
  verify_product(wide.slice(1, 3, 36), wide.slice(1, 50, 83).t());
  verify_product(wide.slice(1, 3, 36).t(), wide.slice(1, 41, 90));
}

TEST(Matmul, KeepsANonFiniteValueToItsRowOrColumn) {
  const Tensor a = normal({9, 21});
  const Tensor b = normal({21, 19});
  a[2][20] = NAN;
  b[4][18] = INFINITY;
  verify_product(a, b);
}

class CpuMatmul : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!testing::device().is_cpu()) GTEST_SKIP() << "a promise of the CPU's kernel alone";
  }

  const Kernels& kernels_ = tuned_kernels(at::kCPU);
};

TEST_F(CpuMatmul, GivesARowTheSameBitsInAnyCompanyAndAtAnyAddress) {
  const Tensor a = normal({20, 701});
  const Tensor b = normal({701, 70});
  const Tensor shifted = blank({b.numel() + 1}).slice(0, 1).view_as(b).copy_(b);
  for_each_target([&] {
    const Tensor whole = product(kernels_, a, b);
    EXPECT_TRUE(same_bits(product(kernels_, a.slice(0, 7, 10), shifted), whole.slice(0, 7, 10)));
    EXPECT_TRUE(same_bits(product(kernels_, a.t().contiguous().t(), b.t().contiguous().t()), whole));
  });
}

TEST_F(CpuMatmul, AccumulatesWithTheBitsOfAProductAndThenASum) {
  for (const int64_t depth : {256, 1300}) {
    const Tensor a = normal({depth, 14}).t();
    const Tensor b = normal({depth, 64});
    const Tensor accumulator = normal({14, 64});
    const Tensor expected = accumulator + product(kernels_, a, b);
    kernels_.matmul(a, b, {.addend = accumulator}, accumulator);
    EXPECT_TRUE(same_bits(accumulator, expected));
  }
}

TEST_F(CpuMatmul, GivesTheSameProductsThroughMklOnAnyNumberOfThreads) {
  if (!cpu::has_amx_product()) GTEST_SKIP() << "This libtorch has no MKL.";
  const int threads = at::get_num_threads();
  for (const auto [m, k, n] : {ProductShape{1, 1, 1}, {5, 1, 3}, {1, 9, 17}, {257, 70, 513}}) {
    for (const int way : {0, 1, 2, 3}) {
      SCOPED_TRACE(cat(m, "x", k, "x", n, ", way ", way));
      const Tensor a = operand(m, k, at::kBFloat16, way / 2 == 1);
      const Tensor b = operand(k, n, at::kBFloat16, way % 2 == 1);
      const Epilogue epilogue{normal({n}, at::kBFloat16), normal({m, n}, at::kBFloat16)};
      const Tensor sum = exact(a).mm(exact(b)) + exact(epilogue.addend);
      const Tensor full = blank_like(epilogue.addend);
      cpu::amx_product(a, b, epilogue, full);
      EXPECT_TRUE(close(full, sum + exact(epilogue.bias)));

      Tensors accumulators;
      for (const int count : {1, 3, threads}) {
        at::set_num_threads(count);
        const Tensor& accumulator = accumulators.emplace_back(epilogue.addend.to(at::kFloat));
        cpu::amx_product(a, b, {.addend = accumulator}, accumulator);
      }
      EXPECT_TRUE(close(accumulators[0], sum));
      EXPECT_TRUE(same_bits(accumulators[0], accumulators[1]));
    }
  }
}

TEST_F(CpuMatmul, RefusesTensorsThatDoNotFit) {
  const Tensor a = normal({4, 6});
  EXPECT_ERROR(InternalError, product(kernels_, a, a), "cannot multiply [4, 6] by [4, 6]");
  EXPECT_ERROR(InternalError, product(kernels_, a, a.t(), {.bias = a[0]}), "needs a contiguous Float[4]");
  EXPECT_ERROR(InternalError, product(kernels_, a.slice(1, 0, 6, 2), normal({3, 2})), "needs a stride of 1");
  EXPECT_ERROR(InternalError, product(kernels_, a.to(at::kDouble), a.t()), "got Double");
}

}  // namespace
}  // namespace fullbore::kernels
