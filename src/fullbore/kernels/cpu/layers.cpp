// The CPU back end: it checks each call's tensors, and hands their memory to the vector code.

#include <algorithm>

#include "fullbore/kernels/cpu/arrays.h"
#include "fullbore/kernels/cpu/parallel.h"
#include "fullbore/kernels/cpu/simd/jobs.h"
#include "fullbore/kernels/kernels.h"

namespace fullbore::kernels::cpu {
namespace {

void expect(const Tensor& tensor, at::IntArrayRef shape, at::ScalarType type) {
  FULLBORE_ASSERT(tensor.defined(), "a kernel needs ", type, shape, " and got no tensor");
  FULLBORE_ASSERT(
      tensor.is_cpu() && tensor.scalar_type() == type && tensor.sizes() == shape && tensor.is_contiguous(),
      "a CPU kernel needs a contiguous ", type, shape, " and got ", tensor.scalar_type(), tensor.sizes(),
      " with strides ", tensor.strides(), " on ", tensor.device());
}

void expect_dimensions(const Tensor& tensor, int64_t count) {
  FULLBORE_ASSERT(tensor.dim() == count, "a kernel needs ", count, " dimensions and got ", tensor.sizes());
}

Array checked(const Tensor& tensor, at::IntArrayRef shape, at::ScalarType type) {
  expect(tensor, shape, type);
  return array_of(tensor);
}

Array like(const Tensor& model, const Tensor& tensor) {
  return checked(tensor, model.sizes(), model.scalar_type());
}
Array like_or_none(const Tensor& model, const Tensor& tensor) {
  return tensor.defined() ? like(model, tensor) : Array{};
}
float* floats(const Tensor& tensor, at::IntArrayRef shape) {
  return checked(tensor, shape, at::kFloat).as<float>();
}

// Each is below `limit`, and is either not negative or one that `skips` allows.
template <class Skips>
const int64_t* indices(const Tensor& tensor, int64_t count, int64_t limit, const Skips& skips) {
  expect(tensor, count, at::kLong);
  const auto* first = tensor.const_data_ptr<int64_t>();
  std::for_each_n(first, count, [&](int64_t index) {
    FULLBORE_ASSERT(index < 0 ? skips(index) : index < limit, "the index ", index, " is outside [0, ", limit,
                    ")");
  });
  return first;
}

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
  run(MatmulJob{.a = left,
                .b = right,
                .bias = bias.defined() ? checked(bias, right.columns, bias.scalar_type()) : Array{},
                .addend = like_or_none(out, epilogue.addend),
                .out = checked(out, {left.rows, right.columns}, out.scalar_type())});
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
                      .grad_weight = grads.weight.defined() ? floats(grads.weight, x.size(-1)) : nullptr,
                      .grad_bias = grads.bias.defined() ? floats(grads.bias, x.size(-1)) : nullptr});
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
  run(DropoutJob{.samples = x.size(0),
                 .length = x.size(1),
                 .width = x.size(2),
                 .hash = {dropout.probability, dropout.key},
                 .first_sample = dropout.first_sample,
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
          .scale = attention.scale,
          .hash = {attention.dropout.probability, attention.dropout.key},
          .first_sample = attention.dropout.first_sample,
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
  run(CrossEntropyJob{
      .rows = rows,
      .width = width,
      .logits = floats(logits, logits.sizes()),
      .targets = indices(targets, rows, width, [](int64_t id) { return id == kIgnoredTarget; }),
      .grad_scale = grad_scale,
      .losses = floats(losses, rows),
      .grad_logits = checked(grad_logits, logits.sizes(), grad_logits.scalar_type())});
}

void gather_rows(const Tensor& table, const Tensor& rows, const Tensor& out) {
  expect_dimensions(table, 2);
  const int64_t count = rows.numel(), width = table.size(1);
  const int64_t* row = indices(rows, count, table.size(0), [](int64_t) { return false; });
  const Array from = array_of(table);
  const Array to = checked(out, {count, width}, table.scalar_type());
  parallel_for(count, grain_for(width), [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      std::copy_n((from + row[t] * width).as<char>(), width * size_of(from.type),
                  (to + t * width).as<char>());
    }
  });
}

void add_rows(const Tensor& x, const Tensor& rows, const Tensor& table) {
  expect_dimensions(x, 2);
  run(AddRowsJob{.count = x.size(0),
                 .width = x.size(1),
                 .x = array_of(x),
                 .rows = indices(rows, x.size(0), table.size(0), [](int64_t) { return true; }),
                 .table = floats(table, {table.size(0), x.size(1)})});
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
    .gather_rows = gather_rows,
    .add_rows = add_rows,
};

}  // namespace
}  // namespace fullbore::kernels::cpu

namespace fullbore::kernels {

const Kernels& tuned_kernels(at::Device device) {
  return device.is_cpu() ? cpu::kTable : reference_kernels();
}

}  // namespace fullbore::kernels
