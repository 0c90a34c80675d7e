#include <cmath>
#include <numbers>

#include "fullbore/base/error.h"
#include "kernels/oracle.h"
#include "support/errors.h"

namespace fullbore::kernels {
namespace {

// Less than a vector, no multiple of one, and enough for three threads.
constexpr std::array<std::array<int64_t, 2>, 4> kShapes{{{0, 8}, {3, 5}, {33, 64}, {131, 397}}};

template <class Body>
void for_each_type_and_shape(const Body& body) {
  for (const auto type : kTypes) {
    for (const auto [rows, width] : kShapes) {
      SCOPED_TRACE(cat(type, " ", rows, "x", width));
      body(type, rows, width);
    }
  }
}

void verify_norm(const Tensor& x, const Norm& norm, double tolerance = 2e-6) {
  const Tensor grad_out = normal(x.sizes(), x.scalar_type());
  const Tensor grad_residual = normal(x.sizes(), x.scalar_type());
  const Tensor input = exact(x), weight = exact(norm.weight), bias = exact(norm.bias);
  const Tensor out = norm.kind == NormKind::Rms ? at::rms_norm(input, x.size(1), weight, norm.eps)
                                                : at::layer_norm(input, x.size(1), weight, bias, norm.eps);
  out.backward(exact(grad_out));
  verify(
      [&](const Kernels& kernels) {
        Tensors got{blank_like(x), blank_like(x), blank_like(x), blank(x.size(1)), blank(x.size(1))};
        kernels.norm(x, norm, got[0]);
        kernels.norm_backward(x, norm, grad_out, {}, {.input = got[1]});
        kernels.norm_backward(x, norm, grad_out, grad_residual, {got[2], got[3], got[4]});
        return got;
      },
      {out, input.grad(), input.grad() + exact(grad_residual), weight.grad(), exact(grad_out).sum(0)},
      tolerance);
}

TEST(Norm, MatchesAutograd) {
  for_each_type_and_shape([](at::ScalarType type, int64_t rows, int64_t width) {
    const Tensor x = normal({rows, width}, type) + 0.5;
    verify_norm(x, {NormKind::Rms, 1e-2F, normal(width, type)});
    verify_norm(x, {NormKind::Layer, 1e-5F, normal(width, type), normal(width, type)});
  });
}

TEST(Norm, KeepsItsVarianceUnderALargeMean) {
  verify_norm(normal({4, 100}) + 1000, {NormKind::Layer, 1e-5F, normal(100), normal(100)}, 5e-4);
}

Tensor textbook(Activation activation, const Tensor& x) {
  switch (activation) {
    case Activation::Silu:
      return x * x.sigmoid();
    case Activation::Gelu:
      return x * (-x / std::numbers::sqrt2).erfc() / 2;
    case Activation::GeluTanh:
      return x * (1 + (std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x.pow(3))).tanh()) / 2;
    case Activation::Relu:
      break;
  }
  return x.relu();
}

constexpr std::array kActivations{Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::Relu};

TEST(Activation, MatchesAutograd) {
  for_each_type_and_shape([](at::ScalarType type, int64_t rows, int64_t width) {
    const Tensor x = normal({rows, width}, type, 3);
    const Tensor up = normal(x.sizes(), type);
    const Tensor grad_out = normal(x.sizes(), type);
    for (const Activation activation : kActivations) {
      const Tensor plain_input = exact(x), gated_input = exact(x), gain = exact(up);
      const Tensor plain = textbook(activation, plain_input);
      const Tensor gated = textbook(activation, gated_input) * gain;
      (plain + gated).backward(exact(grad_out));
      verify(
          [&](const Kernels& kernels) {
            Tensors got{blank_like(x), blank_like(x), blank_like(x), blank_like(x), blank_like(x)};
            kernels.activate(activation, x, {}, got[0]);
            kernels.activate(activation, x, up, got[1]);
            kernels.activate_backward(activation, x, {}, grad_out, got[2], {});
            kernels.activate_backward(activation, x, up, grad_out, got[3], got[4]);
            return got;
          },
          {plain, gated, plain_input.grad(), gated_input.grad(), gain.grad()});
    }
  });
}

TEST(Activation, IsAccurateToRoundingOverTheWholeRange) {
  const Tensor x =
      at::cat({at::linspace(-12, 12, 20001), at::logspace(-20, 9, 500), -at::logspace(-20, 9, 500)});
  for (const Activation activation : kActivations) {
    const Tensor input = exact(x);
    const Tensor value = textbook(activation, input);
    value.sum().backward();
    for_each_target([&] {
      const Tensor out = at::empty_like(x), slope = at::empty_like(x);
      tuned_kernels(at::kCPU).activate(activation, x, {}, out);
      tuned_kernels(at::kCPU).activate_backward(activation, x, {}, at::ones_like(x), slope, {});
      EXPECT_LT(((out - value) / x.abs().clamp_min(1e-30)).abs().max().item<double>(), 3e-7);
      EXPECT_LT((slope - input.grad()).abs().max().item<double>(), 4e-7);
    });
  }
}

TEST(Activation, KeepsANaN) {
  const Tensor x = blank(11, at::kBFloat16);
  for (const Activation activation : kActivations) {
    verify(
        [&](const Kernels& kernels) {
          const Tensor out = at::zeros_like(x);
          kernels.activate(activation, x, {}, out);
          return Tensors{out};
        },
        {x});
  }
}

TEST(Rotate, MultipliesByAUnitComplexNumber) {
  for (const auto type : kTypes) {
    for (const int64_t half : {1, 11, 32}) {
      const Tensor x = normal({2, 75, 5, 2 * half}, type);
      const Tensor angles = normal({75, half}, at::kFloat, 3);
      const auto turned = [&](int sign) {
        const Tensors parts = exact(x).chunk(2, -1);
        const Tensor turn = at::complex(exact(angles.cos()), sign * exact(angles.sin())).unsqueeze(1);
        const Tensor product = at::complex(parts[0], parts[1]) * turn;
        return at::cat({at::real(product), at::imag(product)}, -1);
      };
      verify(
          [&](const Kernels& kernels) {
            Tensors got{blank_like(x), x.clone()};
            kernels.rotate(x, angles.cos(), angles.sin(), false, got[0]);
            kernels.rotate(got[1], angles.cos(), angles.sin(), true, got[1]);
            return got;
          },
          {turned(1), turned(-1)});
    }
  }
}

TEST(CrossEntropy, MatchesAutograd) {
  for (const auto type : kTypes) {
    for (const auto& [rows, width] : {std::pair{2, 1}, {5, 7}, {40, 1000}, {4, 50257}}) {
      const Tensor logits = normal({rows, width}, at::kFloat, 4) + 100;
      const Tensor targets = integers(rows, 0, width);
      targets[0] = width - 1;
      targets[1] = kIgnoredTarget;
      const Tensor input = exact(logits);
      const Tensor losses =
          at::cross_entropy_loss(input, targets.cpu(), {}, at::Reduction::None, kIgnoredTarget);
      (losses.sum() * 0.25).backward();
      verify(
          [&](const Kernels& kernels) {
            const Tensor copy = logits.clone();
            Tensors got{blank(rows), type == at::kFloat ? copy : blank(logits.sizes(), type)};
            kernels.cross_entropy(copy, targets, 0.25F, got[0], got[1]);
            return got;
          },
          {losses, input.grad()}, 1e-5);
    }
  }
}

TEST(CrossEntropy, GivesZerosForAnIgnoredTargetAndNaNForABrokenRow) {
  const Tensor logits = normal({3, 21});
  logits[0][4] = NAN;
  logits[1][20] = NAN;
  logits[2][9] = INFINITY;
  const Tensor targets = integers(3, 0, 4);
  targets[0] = kIgnoredTarget;
  const Tensors expected{blank(3), blank({3, 21})};
  for (const Tensor& tensor : expected) tensor[0].zero_();
  verify(
      [&](const Kernels& kernels) {
        Tensors got{normal(3), normal({3, 21}, at::kBFloat16)};
        kernels.cross_entropy(logits, targets, 1, got[0], got[1]);
        return got;
      },
      expected, 0);
}

TEST(Rows, AreSummedGatheredAndScattered) {
  for_each_type_and_shape([](at::ScalarType type, int64_t count, int64_t width) {
    const Tensor x = normal({count, width}, type);
    const Tensor table = normal({9, width});
    const Tensor rows = integers(count, -2, 9);
    const Tensor one_hot = (rows.cpu().unsqueeze(1) == at::arange(9)).to(at::kDouble);
    const Tensor valid_rows = rows.abs();
    verify(
        [&](const Kernels& kernels) {
          Tensors got{table[0].clone(), table.clone(), blank_like(x)};
          kernels.add_row_sum(x, got[0]);
          kernels.add_rows(x, rows, got[1]);
          kernels.gather_rows(table.to(type), valid_rows, got[2]);
          return got;
        },
        {exact(table[0]) + exact(x).sum(0), exact(table) + one_hot.t().mm(exact(x)),
         at::embedding(table.to(type), valid_rows)});
  });
}

TEST(Rows, OutsideTheTableAreRefusedOnTheCpu) {
  const Kernels& kernels = tuned_kernels(at::kCPU);
  const Tensor table = at::zeros({3, 4});
  const Tensor row = at::zeros({1, 4});
  const auto index = [](int64_t value) { return at::full({1}, value, at::kLong); };
  EXPECT_ERROR(InternalError, kernels.gather_rows(table, index(-1), row), "-1 is outside [0, 3)");
  EXPECT_ERROR(InternalError, kernels.add_rows(row, index(3), table), "3 is outside [0, 3)");
  EXPECT_ERROR(InternalError, kernels.cross_entropy(row, index(4), 1, at::zeros(1), row),
               "4 is outside [0, 4)");
}

// Every 16-bit value, the ties between neighbours and what lies just beside them, through a product with one.
TEST(Rounding, IsAtensInBothDirections) {
  const Tensor one = at::ones({1, 1});
  for (const auto type : {at::kBFloat16, at::kHalf}) {
    const Tensor all = at::arange(-32767, 32768, at::kShort).view(type).unsqueeze(0);  // All but -0.
    const Tensor wide = all.to(at::kFloat);
    const Tensor ties = wide + (wide.roll(-1) - wide) / 2;
    const Tensor extremes = at::tensor({65519.0F, 65520.0F, -1e9F, 3.4e38F, 1e-20F}).unsqueeze(0);
    const Tensor loud_nan = at::full({1, 1}, -1, at::kInt).view(at::kFloat);
    const Tensor values =
        at::cat({wide, ties, ties.nextafter(wide), ties.nextafter(2 * ties), extremes, loud_nan}, 1) + 0;
    for_each_target([&] {
      const Tensor widened = at::empty_like(wide);
      tuned_kernels(at::kCPU).matmul(one.to(type), all, {}, widened);
      EXPECT_TRUE(same_bits(widened, wide));
      const Tensor rounded = at::empty_like(values, type);
      tuned_kernels(at::kCPU).matmul(one, values, {}, rounded);
      EXPECT_TRUE(same_bits(rounded, values.to(type)));
    });
  }
}

}  // namespace
}  // namespace fullbore::kernels
