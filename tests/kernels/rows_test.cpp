#include "fullbore/base/error.h"
#include "kernels/oracle.h"
#include "support/errors.h"

namespace fullbore::kernels {
namespace {

TEST(Rows, AreSummedGatheredAndScattered) {
  for_each_type_and_shape([](at::ScalarType type, int64_t count, int64_t width) {
    const Tensor x = normal({count, width}, type);
    const Tensor table = normal({9, width});
    const Tensor rows = integers(count, -2, 9);
    const Tensor one_hot = (rows.cpu().unsqueeze(1) == at::arange(9)).to(at::kDouble);
    verify(
        [&](const Kernels& kernels) {
          Tensors got{table[0].clone(), table.clone(), blank_like(x)};
          kernels.add_row_sum(x, got[0]);
          kernels.add_rows(x, rows, got[1]);
          kernels.gather_rows(table.to(type), rows, got[2]);
          return got;
        },
        {exact(table[0]) + exact(x).sum(0), exact(table) + one_hot.t().mm(exact(x)),
         one_hot.mm(exact(table.to(type)))});
  });
}

TEST(Rows, OfAnEmptyTableAreZeros) {
  const Tensor table = blank({0, 5}), rows = integers(3, -4, 0);
  verify(
      [&](const Kernels& kernels) {
        Tensors got{blank({3, 5})};
        kernels.gather_rows(table, rows, got[0]);
        kernels.add_rows(got[0], rows, table);
        return got;
      },
      {at::zeros({3, 5})});
}

void verify_mixture(const Tensor& x, const Tensor& rows, const Tensor& weights) {
  const Tensor addend = normal({rows.size(0), x.size(1)}, x.scalar_type());
  const Tensor grad_out = normal(addend.sizes(), x.scalar_type());
  const Tensor input = exact(x), gains = exact(weights.defined() ? weights : at::ones(rows.sizes()));
  const Tensor mixed = (at::embedding(input, rows.cpu()) * gains.unsqueeze(2)).sum(1);
  mixed.backward(exact(grad_out));
  verify(
      [&](const Kernels& kernels) {
        Tensors got{blank_like(addend), addend.clone(), blank_like(x), x.clone(), blank(rows.sizes())};
        kernels.mix_rows(x, rows, weights, {}, got[0]);
        kernels.mix_rows(x, rows, weights, got[1], got[1]);
        kernels.mix_rows_backward({}, rows, weights, grad_out, got[2], {});
        kernels.mix_rows_backward(got[3], rows, weights, grad_out, got[3], got[4]);
        return got;
      },
      {mixed, mixed + exact(addend), input.grad(), input.grad(), gains.grad()});
}

TEST(Rows, AreMixedAsAutogradHasIt) {
  for_each_type_and_shape([](at::ScalarType type, int64_t count, int64_t width) {
    const auto shuffled = [&](int64_t terms) { return normal(count * terms).argsort().view({count, terms}); };
    verify_mixture(normal({count * 3, width}, type), shuffled(3), normal({count, 3}));
    verify_mixture(normal({count * 2, width}, type), shuffled(2), {});
  });
}

TEST(Rows, AreMixedInOrderAndRoundedOnce) {
  const auto column = [](at::ArrayRef<float> values) {
    return at::tensor(values).to(testing::device(), at::kBFloat16).unsqueeze(1);
  };
  const Tensor x = column({0x1p30F, -0x1p30F, 256, 1});
  const Tensor rows =
      at::tensor(at::IntArrayRef{0, 1, 3, 3, 0, 1, 2, 3, 3}).to(testing::device()).view({3, 3});
  const auto expect_order = [&](const Kernels& kernels) {
    const Tensor out = blank({3, 1}, at::kBFloat16);
    kernels.mix_rows(x, rows, {}, {}, out);
    EXPECT_TRUE(same_bits(out, column({1, 0, 258})));
  };
  expect_order(reference_kernels());
  for_each_target([&] { expect_order(tuned_kernels(testing::device())); });
}

TEST(Rows, OutsideTheTableAreRefusedOnTheCpu) {
  const Kernels& kernels = tuned_kernels(at::kCPU);
  const Tensor table = at::zeros({3, 4});
  const Tensor row = at::zeros({1, 4});
  const auto index = [](int64_t value) { return at::full({1}, value, at::kLong); };
  EXPECT_ERROR(InternalError, kernels.gather_rows(table, index(3), row), "3 is outside [0, 3)");
  EXPECT_ERROR(InternalError, kernels.mix_rows(table, index(-1).view({1, 1}), {}, {}, row),
               "-1 is outside [0, 3)");
  EXPECT_ERROR(InternalError, kernels.mix_rows_backward(table, index(0).view({1, 1}), {}, row, table, {}),
               "cannot name each of 3 rows");
  EXPECT_ERROR(InternalError, kernels.add_rows(row, index(3), table), "3 is outside [0, 3)");
  EXPECT_ERROR(InternalError, kernels.cross_entropy(row, index(4), 1, at::zeros(1), row),
               "4 is outside [0, 4)");
}

}  // namespace
}  // namespace fullbore::kernels
