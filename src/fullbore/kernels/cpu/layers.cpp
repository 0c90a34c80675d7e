// The CPU back end: it checks each call's tensors, and hands their memory to the vector code.

#include <algorithm>
#include <limits>

#include "fullbore/kernels/cpu/amx_product.h"
#include "fullbore/kernels/cpu/back_end.h"
#include "fullbore/kernels/cpu/checks.h"
#include "fullbore/kernels/cpu/parallel.h"
#include "fullbore/kernels/cpu/simd/jobs.h"

namespace fullbore::kernels::cpu {
namespace {

constexpr auto kSkipsNone = [](int64_t) { return false; };
constexpr auto kSkipsAny = [](int64_t) { return true; };
constexpr auto kSkipsIgnored = [](int64_t target) { return target == kIgnoredTarget; };

Matrix matrix_of(const Tensor& tensor) {
  expect_dimensions(tensor, 2);
  const Array data{tensor.data_ptr(), type_of(tensor)};
  const int64_t rows = tensor.size(0);
  const int64_t columns = tensor.size(1);
  if (tensor.stride(1) == 1 || columns <= 1 || rows == 0) return {data, rows, columns, tensor.stride(0), 1};
  FULLBORE_ASSERT(tensor.stride(0) == 1 || rows == 1, "an operand of a product needs a stride of 1, and has ",
                  tensor.strides());
  return {data, rows, columns, 1, tensor.stride(1)};
}

void matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& out) {
  const Matrix left = matrix_of(a);
  const Matrix right = matrix_of(b);
  FULLBORE_ASSERT(left.columns == right.rows, "cannot multiply ", a.sizes(), " by ", b.sizes());
  const Tensor& bias = epilogue.bias;
  const MatmulJob job{.a = left,
                      .b = right,
                      .bias = bias.defined() ? checked(bias, right.columns, bias.scalar_type()) : Array{},
                      .addend = like_or_none(out, epilogue.addend),
                      .out = checked(out, {left.rows, right.columns}, out.scalar_type())};
  if (prefers_amx_product(a, b)) return amx_product(a, b, epilogue, out);
  run(job);
}

void add_row_sum(const Tensor& x, const Tensor& sum) {
  expect_dimensions(x, 2);
  run(RowSumJob{.rows = x.size(0), .width = x.size(1), .x = array_of(x), .sum = floats(sum, x.size(1))});
}

NormJob norm_job(const Tensor& x, const Norm& norm, Array out) {
  const int64_t width = x.size(-1);
  return {.rows = width == 0 ? 0 : x.numel() / width,
          .width = width,
          .centered = norm.kind == NormKind::Layer,
          .eps = norm.eps,
          .x = array_of(x),
          .weight = checked(norm.weight, width, x.scalar_type()),
          .bias = like_or_none(norm.weight, norm.bias),
          .out = out};
}

void norm(const Tensor& x, const Norm& norm, const Tensor& out) { run(norm_job(x, norm, like(x, out))); }

void norm_backward(const Tensor& x, const Norm& norm, const Tensor& grad_out, const Tensor& grad_residual,
                   const NormGradients& grads) {
  run(NormBackwardJob{.forward = norm_job(x, norm, {}),
                      .grad_out = like(x, grad_out),
                      .grad_residual = like_or_none(x, grad_residual),
                      .grad_x = like(x, grads.input),
                      .grad_weight = floats_or_none(grads.weight, x.size(-1)),
                      .grad_bias = floats_or_none(grads.bias, x.size(-1))});
}

ActivateJob activate_job(Activation activation, const Tensor& x, const Tensor& up, Array out) {
  return {
      .activation = activation, .count = x.numel(), .x = array_of(x), .up = like_or_none(x, up), .out = out};
}

void activate(Activation activation, const Tensor& x, const Tensor& up, const Tensor& out) {
  run(activate_job(activation, x, up, like(x, out)));
}

void activate_backward(Activation activation, const Tensor& x, const Tensor& up, const Tensor& grad_out,
                       const Tensor& grad_x, const Tensor& grad_up) {
  run(ActivateBackwardJob{.forward = activate_job(activation, x, up, {}),
                          .grad_out = like(x, grad_out),
                          .grad_x = like(x, grad_x),
                          .grad_up = up.defined() ? like(x, grad_up) : Array{}});
}

void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool inverse, const Tensor& out) {
  expect_dimensions(x, 4);
  FULLBORE_ASSERT(x.size(3) % 2 == 0, "a head of ", x.size(3), " does not divide into pairs");
  run(RotateJob{.samples = x.size(0),
                .length = x.size(1),
                .heads = x.size(2),
                .head_size = x.size(3),
                .cos = floats(cos, {x.size(1), x.size(3) / 2}),
                .sin = floats(sin, cos.sizes()),
                .inverse = inverse,
                .x = array_of(x),
                .out = like(x, out)});
}

void dropout(const Tensor& x, const Dropout& dropout, const Tensor& residual, const Tensor& out) {
  expect_dimensions(x, 3);
  run(DropoutJob{.rows = x.size(0) * x.size(1),
                 .width = x.size(2),
                 .hash = {dropout.probability, dropout.key},
                 .first_sample = dropout.first_sample,
                 .first_token = dropout.first_token,
                 .length = dropout.length > 0 ? dropout.length : x.size(1),
                 .x = array_of(x),
                 .residual = like_or_none(x, residual),
                 .out = like(x, out)});
}

AttendJob attend_job(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
                     const Tensor& log_sum_exp) {
  expect_dimensions(in.query, 4);
  const int64_t samples = in.query.size(0), length = in.query.size(1), heads = in.query.size(2);
  const int64_t kv_heads = in.key.size(2), head_size = in.query.size(3);
  FULLBORE_ASSERT(kv_heads > 0 && heads % kv_heads == 0, heads, " heads cannot share ", kv_heads,
                  " KV heads");
  FULLBORE_ASSERT(attention.scale > 0, "the scale of attention must be positive, and is ", attention.scale);
  return {.samples = samples,
          .length = length,
          .heads = heads,
          .kv_heads = kv_heads,
          .head_size = head_size,
          .window = attention.window > 0 && attention.window <= length ? attention.window : length + 1,
          .positions = positions_or_none(attention.positions, samples, length),
          .scale = attention.scale,
          .hash = {attention.dropout.probability, attention.dropout.key},
          .first_sample = attention.dropout.first_sample,
          .first_head = attention.first_head,
          .query = array_of(in.query),
          .key = checked(in.key, {samples, length, kv_heads, head_size}, in.query.scalar_type()),
          .value = like(in.key, in.value),
          .out = like(in.query, out),
          .log_sum_exp = floats(log_sum_exp, {samples, heads, length})};
}

void attend(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
            const Tensor& log_sum_exp) {
  run(attend_job(in, attention, out, log_sum_exp));
}

void attend_backward(const QueryKeyValue& in, const Attention& attention, const Tensor& out,
                     const Tensor& log_sum_exp, const Tensor& grad_out, const QueryKeyValue& grads) {
  run(AttendBackwardJob{.forward = attend_job(in, attention, out, log_sum_exp),
                        .grad_out = like(out, grad_out),
                        .grad_query = like(in.query, grads.query),
                        .grad_key = like(in.key, grads.key),
                        .grad_value = like(in.value, grads.value)});
}

void cross_entropy(const Tensor& logits, const Tensor& targets, float grad_scale, const Tensor& losses,
                   const Tensor& grad_logits) {
  expect_dimensions(logits, 2);
  const int64_t rows = logits.size(0), width = logits.size(1);
  run(CrossEntropyJob{.rows = rows,
                      .width = width,
                      .logits = floats(logits, logits.sizes()),
                      .targets = indices(targets, rows, width, kSkipsIgnored),
                      .grad_scale = grad_scale,
                      .losses = floats(losses, rows),
                      .grad_logits = checked(grad_logits, logits.sizes(), grad_logits.scalar_type())});
}

void log_sum_exp(const Tensor& logits, const Tensor& out) {
  expect_dimensions(logits, 2);
  run(LogSumExpJob{.rows = logits.size(0),
                   .width = logits.size(1),
                   .logits = floats(logits, logits.sizes()),
                   .out = floats(out, logits.size(0))});
}

void softmax_gradient(const Tensor& logits, const Tensor& log_sum_exp, const Tensor& targets,
                      int64_t first_class, float grad_scale, const Tensor& grad_logits) {
  expect_dimensions(logits, 2);
  const int64_t rows = logits.size(0);
  run(SoftmaxGradientJob{
      .rows = rows,
      .width = logits.size(1),
      .logits = floats(logits, logits.sizes()),
      .log_sum_exp = floats(log_sum_exp, rows),
      .targets = indices(targets, rows, std::numeric_limits<int64_t>::max(), kSkipsIgnored),
      .first_class = first_class,
      .grad_scale = grad_scale,
      .grad_logits = checked(grad_logits, logits.sizes(), grad_logits.scalar_type())});
}

void gather_rows(const Tensor& table, const Tensor& rows, const Tensor& out) {
  expect_dimensions(table, 2);
  const int64_t count = rows.numel(), width = table.size(1);
  const int64_t* row = indices(rows, count, table.size(0), kSkipsAny);
  const Array from = array_of(table);
  const Array to = checked(out, {count, width}, table.scalar_type());
  const int64_t bytes = width * size_of(from.type);
  parallel_for(count, grain_for(width), [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      if (row[t] < 0) {
        std::fill_n((to + t * width).as<char>(), bytes, 0);
      } else {
        std::copy_n((from + row[t] * width).as<char>(), bytes, (to + t * width).as<char>());
      }
    }
  });
}

void add_rows(const Tensor& x, const Tensor& rows, const Tensor& table) {
  expect_dimensions(x, 2);
  run(AddRowsJob{.count = x.size(0),
                 .width = x.size(1),
                 .x = array_of(x),
                 .rows = indices(rows, x.size(0), table.size(0), kSkipsAny),
                 .table = floats(table, {table.size(0), x.size(1)})});
}

Mixture mixture_of(const Tensor& x, const Tensor& rows, const Tensor& weights) {
  expect_dimensions(x, 2);
  expect_dimensions(rows, 2);
  return {.count = rows.size(0),
          .terms = rows.size(1),
          .width = x.size(1),
          .rows = indices(rows, rows.sizes(), x.size(0), kSkipsNone),
          .weights = floats_or_none(weights, rows.sizes())};
}

void mix_rows(const Tensor& x, const Tensor& rows, const Tensor& weights, const Tensor& addend,
              const Tensor& out) {
  run(MixRowsJob{.mixture = mixture_of(x, rows, weights),
                 .x = array_of(x),
                 .addend = like_or_none(out, addend),
                 .out = checked(out, {rows.size(0), x.size(1)}, x.scalar_type())});
}

void mix_rows_backward(const Tensor& x, const Tensor& rows, const Tensor& weights, const Tensor& grad_out,
                       const Tensor& grad_x, const Tensor& grad_weights) {
  FULLBORE_ASSERT(rows.numel() == grad_x.size(0), rows.numel(), " indices cannot name each of ",
                  grad_x.size(0), " rows once");
  run(MixRowsBackwardJob{.mixture = mixture_of(grad_x, rows, weights),
                         .x = grad_weights.defined() ? like(grad_x, x) : Array{},
                         .grad_out = checked(grad_out, {rows.size(0), grad_x.size(1)}, grad_x.scalar_type()),
                         .grad_x = array_of(grad_x),
                         .grad_weights = floats_or_none(grad_weights, rows.sizes())});
}

constexpr Kernels kTable{
    .matmul = matmul,
    .add_row_sum = add_row_sum,
    .norm = norm,
    .norm_backward = norm_backward,
    .activate = activate,
    .activate_backward = activate_backward,
    .rotate = rotate,
    .dropout = dropout,
    .attend = attend,
    .attend_backward = attend_backward,
    .cross_entropy = cross_entropy,
    .log_sum_exp = log_sum_exp,
    .softmax_gradient = softmax_gradient,
    .gather_rows = gather_rows,
    .add_rows = add_rows,
    .mix_rows = mix_rows,
    .mix_rows_backward = mix_rows_backward,
};

}  // namespace

const Kernels& layer_kernels() { return kTable; }

}  // namespace fullbore::kernels::cpu
