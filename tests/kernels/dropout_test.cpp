#include <cmath>

#include "kernels/oracle.h"

namespace fullbore::kernels {
namespace {

Tensor dropped(const Kernels& kernels, const Tensor& x, const Dropout& dropout, const Tensor& residual = {}) {
  Tensor out = blank_like(x);
  kernels.dropout(x, dropout, residual, out);
  return out;
}

// One where an element is kept.
Tensor mask(at::IntArrayRef shape, const Dropout& dropout, const Kernels& kernels = reference_kernels()) {
  return (dropped(kernels, blank(shape).fill_(1), dropout) != 0).to(at::kCPU, at::kDouble);
}

// In standard deviations of the mean, for independent terms of mean 0 and variance 1.
double surprise(const Tensor& terms) {
  return std::abs(terms.sum().item<double>()) / std::sqrt(terms.numel());
}

TEST(Dropout, ScalesWhatItKeepsAndAddsTheResidual) {
  for (const auto type : kTypes) {
    const Tensor x = normal({3, 50, 333}, type);
    const Tensor residual = normal(x.sizes(), type);
    const Dropout dropout{.probability = 0.25F, .key = RandomKey(7), .first_sample = 11};
    const Tensor kept = exact(x) * mask(x.sizes(), dropout) / 0.75;
    verify(
        [&](const Kernels& kernels) {
          return Tensors{dropped(kernels, x, dropout), dropped(kernels, x, dropout, residual),
                         dropped(kernels, x, {.probability = 0}, residual),
                         dropped(kernels, x, {.probability = 1}, residual)};
        },
        {kept, kept + exact(residual), exact(x) + exact(residual), residual});
  }
}

TEST(Dropout, DropsAtItsRate) {
  for (const double rate : {0.001, 0.1, 0.5, 0.9}) {
    const Tensor kept = mask({4, 128, 512}, {.probability = static_cast<float>(rate), .key = RandomKey(2)});
    EXPECT_LT(surprise((kept - (1 - rate)) / std::sqrt(rate * (1 - rate))), 4) << rate;
  }
}

TEST(Dropout, ElementsAreIndependent) {
  const auto signs = [](uint64_t seed) { return 2 * mask({32, 64, 128}, {0.5F, RandomKey(seed)}) - 1; };
  const Tensor x = signs(3);
  EXPECT_LT(surprise(x * signs(4)), 4);
  for (const int64_t axis : {0, 1, 2}) {
    for (const int64_t lag : {1, 2, 8}) {
      const Tensor pairs = x * x.roll(lag, axis);
      EXPECT_LT(surprise(pairs), 4) << "axis " << axis << ", lag " << lag;
      // A hash that only XORs its facts together makes the corners of every rectangle agree.
      EXPECT_LT(surprise(pairs * pairs.roll(1, (axis + 1) % 3)), 4) << "axis " << axis << ", lag " << lag;
    }
  }
}

TEST(Dropout, MaskIsTheSameHoweverTheBatchIsCut) {
  const Tensor whole = mask({5, 9, 37}, {0.4F, RandomKey(6), 0});
  for_each_target([&] {
    const Tensor part = mask({2, 6, 37}, {0.4F, RandomKey(6), 3}, tuned_kernels(testing::device()));
    EXPECT_TRUE(part.equal(whole.slice(0, 3).slice(1, 0, 6)));
  });
}

TEST(Dropout, ARunOfTokensHasTheMaskOfItsMicrobatch) {
  const Tensor whole = mask({4, 9, 37}, {0.4F, RandomKey(6), 2}).flatten(0, 1);
  const Dropout run{
      .probability = 0.4F, .key = RandomKey(6), .first_sample = 2, .first_token = 7, .length = 9};
  verify(
      [&](const Kernels& kernels) {
        return Tensors{mask({1, 22, 37}, run, kernels)[0], mask({2, 11, 37}, run, kernels).flatten(0, 1)};
      },
      Tensors(2, whole.narrow(0, 7, 22)), 0);
}

TEST(Dropout, TakesNoRows) {
  for (const Tensor& x : {blank({0, 3, 8}), blank({1, 0, 8})})
    verify([&](const Kernels& kernels) { return Tensors{dropped(kernels, x, {0.5F}, x)}; }, {x});
}

}  // namespace
}  // namespace fullbore::kernels
