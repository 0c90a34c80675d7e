// The kernels that do little more than move rows: rotary embedding, dropout, and sums of rows.

#include "fullbore/kernels/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fullbore/kernels/cpu/simd/rows.cpp"
#include <hwy/foreach_target.h>

#include "fullbore/kernels/cpu/parallel.h"
#include "fullbore/kernels/cpu/simd/jobs.h"
#include "fullbore/kernels/cpu/simd/mask-inl.h"
#include "fullbore/kernels/cpu/simd/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {
namespace {

// Calls body(T{}, row) for each row, on all threads.
template <class Body>
void for_each_row(Type type, int64_t rows, int64_t width, const Body& body) {
  parallel_for(rows, grain_for(width), [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(type, [&](auto element) HWY_ATTR {
      for (int64_t row = begin; row < end; ++row) body(element, row);
    });
  });
}

// Calls body(T{}, first, count) on parts of the columns. A thread then adds up its columns' rows in order.
template <class Body>
void share_columns(Type type, int64_t rows, int64_t width, const Body& body) {
  parallel_for(
      ceil_div(width, kLineFloats), grain_for(rows * kLineFloats), [&](int64_t begin, int64_t end) HWY_ATTR {
        const int64_t first = begin * kLineFloats;
        with_type(type, [&](auto element)
                            HWY_ATTR { body(element, first, std::min(end * kLineFloats, width) - first); });
      });
}

template <class T>
void add_to(float* sum, const T* x, int64_t count) {
  for_each_vector(count, [=](int64_t i, auto lanes)
                             HWY_ATTR { store(load(sum + i, lanes) + load(x + i, lanes), sum + i, lanes); });
}

void rotate(const RotateJob& job) {
  const int64_t width = job.heads * job.head_size;
  for_each_row(job.x.type, job.samples * job.length, width, [&]<class T>(T, int64_t token) HWY_ATTR {
    const int64_t half = job.head_size / 2;
    const float* cos = job.cos + token % job.length * half;
    const float* sin = job.sin + token % job.length * half;
    const Floats direction = splat(job.inverse ? -1 : 1);
    for (int64_t head = token * job.heads; head < (token + 1) * job.heads; ++head) {
      const T* x = job.x.as<T>() + head * job.head_size;
      T* out = job.out.as<T>() + head * job.head_size;
      for_each_vector(half, [&](int64_t i, auto lanes) HWY_ATTR {
        const Floats c = load(cos + i, lanes), s = load(sin + i, lanes) * direction;
        const Floats first = load(x + i, lanes), second = load(x + half + i, lanes);
        store(first * c - second * s, out + i, lanes);
        store(second * c + first * s, out + half + i, lanes);
      });
    }
  });
}

void dropout(const DropoutJob& job) {
  for_each_row(job.x.type, job.rows, job.width, [&]<class T>(T, int64_t row) HWY_ATTR {
    const T* x = (job.x + row * job.width).as<T>();
    const T* residual = (job.residual + row * job.width).as<T>();
    T* out = (job.out + row * job.width).as<T>();
    const bool drops = !job.hash.keeps_all();
    const int64_t token = job.first_token + row;
    const Mask mask =
        Mask(job.hash).with(same(job.first_sample + token / job.length)).with(same(token % job.length));
    for_each_vector(job.width, [&](int64_t i, auto lanes) HWY_ATTR {
      const Floats kept =
          drops ? load(x + i, lanes) * mask.with(counting_from(i)).factors() : load(x + i, lanes);
      store(residual == nullptr ? kept : kept + load(residual + i, lanes), out + i, lanes);
    });
  });
}

void add_row_sum(const RowSumJob& job) {
  share_columns(job.x.type, job.rows, job.width, [&]<class T>(T, int64_t first, int64_t count) HWY_ATTR {
    float* sum = scratch(count)[0];
    std::fill_n(sum, count, 0.0F);
    for (int64_t row = 0; row < job.rows; ++row) add_to(sum, job.x.as<T>() + row * job.width + first, count);
    add_to(job.sum + first, sum, count);
  });
}

void add_rows(const AddRowsJob& job) {
  share_columns(job.x.type, job.count, job.width, [&]<class T>(T, int64_t first, int64_t count) HWY_ATTR {
    for (int64_t t = 0; t < job.count; ++t) {
      if (job.rows[t] < 0) continue;
      add_to(job.table + job.rows[t] * job.width + first, job.x.as<T>() + t * job.width + first, count);
    }
  });
}

void mix_rows(const MixRowsJob& job) {
  const Mixture& mix = job.mixture;
  for_each_row(job.x.type, mix.count, mix.terms * mix.width, [&]<class T>(T, int64_t t) HWY_ATTR {
    const T* addend = (job.addend + t * mix.width).as<T>();
    T* out = (job.out + t * mix.width).as<T>();
    for_each_vector(mix.width, [&, mix, x = job.x.as<T>()](int64_t i, auto lanes) HWY_ATTR {
      Floats sum = splat(0);
      for (int64_t term = t * mix.terms; term < (t + 1) * mix.terms; ++term)
        sum = sum + splat(mix.weight(term)) * load(x + mix.rows[term] * mix.width + i, lanes);
      store(addend == nullptr ? sum : sum + load(addend + i, lanes), out + i, lanes);
    });
  });
}

void mix_rows_backward(const MixRowsBackwardJob& job) {
  const Mixture& mix = job.mixture;
  for_each_row(job.grad_x.type, mix.count * mix.terms, mix.width, [&]<class T>(T, int64_t term) HWY_ATTR {
    const T* grad_out = (job.grad_out + term / mix.terms * mix.width).as<T>();
    const T* x = (job.x + mix.rows[term] * mix.width).as<T>();
    T* grad_x = (job.grad_x + mix.rows[term] * mix.width).as<T>();
    const Floats weight = splat(mix.weight(term));
    Floats dot = splat(0);
    for_each_vector(mix.width, [&](int64_t i, auto lanes) HWY_ATTR {
      const Floats grad = load(grad_out + i, lanes);
      if (x != nullptr) dot = hn::MulAdd(load(x + i, lanes), grad, dot);
      store(weight * grad, grad_x + i, lanes);
    });
    if (job.grad_weights != nullptr) job.grad_weights[term] = sum_of(dot);
  });
}

}  // namespace
}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fullbore::kernels::cpu {

HWY_EXPORT(rotate);
HWY_EXPORT(dropout);
HWY_EXPORT(add_row_sum);
HWY_EXPORT(add_rows);
HWY_EXPORT(mix_rows);
HWY_EXPORT(mix_rows_backward);

void run(const RotateJob& job) { HWY_DYNAMIC_DISPATCH(rotate)(job); }
void run(const DropoutJob& job) { HWY_DYNAMIC_DISPATCH(dropout)(job); }
void run(const RowSumJob& job) { HWY_DYNAMIC_DISPATCH(add_row_sum)(job); }
void run(const AddRowsJob& job) { HWY_DYNAMIC_DISPATCH(add_rows)(job); }
void run(const MixRowsJob& job) { HWY_DYNAMIC_DISPATCH(mix_rows)(job); }
void run(const MixRowsBackwardJob& job) { HWY_DYNAMIC_DISPATCH(mix_rows_backward)(job); }

}  // namespace fullbore::kernels::cpu
#endif
