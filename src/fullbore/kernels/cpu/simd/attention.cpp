// Attention and its backward, in the words of attention_pass-inl.h. Neither holds more than one chunk's
// scores.
//
// Blocks and chunks lie on a fixed grid and are summed in order. So a gradient has the same bits whether one
// thread forms all three from each tile of scores, or many threads form the queries' apart from the keys' and
// values'.

#include "fullbore/kernels/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fullbore/kernels/cpu/simd/attention.cpp"
#include <hwy/foreach_target.h>

#include <cmath>
#include <limits>

#include "fullbore/kernels/cpu/parallel.h"
#include "fullbore/kernels/cpu/simd/attention_pass-inl.h"
#include "fullbore/kernels/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {
namespace {

class Forward : Pass {
 public:
  Forward(const AttendJob& job, const Task& task) : Pass(job, task) {
    const int64_t all = job.length * width_;
    const auto [keys, values, queries, scores, sums] =
        scratch(all, all, QueryPanels::size_for(job.head_size, kBlock), kScoreFloats, kBlock * width_);
    keys_ = {keys, width_};
    values_ = {values, width_};
    queries_ = queries;
    scores_ = {scores, kScoreStride};
    sums_ = {sums, width_};
  }

  void run() {
    widen_rows(of_kv_head(job_.key), job_.length, width_, keys_);
    widen_rows(of_kv_head(job_.value), job_.length, width_, values_);
    for (int64_t first = task_.part * kBlock; first < job_.length; first += task_.parts * kBlock) {
      expect_block(first + task_.parts * kBlock, {job_.query, job_.out});
      for (int64_t head = heads_.begin; head < heads_.end; ++head) attend(head, tokens_.piece(first, kBlock));
    }
  }

 private:
  void attend(int64_t head, Range block) {
    const QueryPanels queries(queries_, job_.head_size);
    pack_panels(of_head(job_.query, head).from(block.begin, 0).transposed(), block.size(), queries);
    // Not -inf, which a query that sees nothing of its first chunk would subtract from itself.
    highest_.fill(std::numeric_limits<float>::lowest());
    total_.fill(0);
    std::fill_n(sums_.data, block.size() * width_, 0.0F);

    for_each_chunk(block, [&](Range chunk) HWY_ATTR {
      dot_products(keys_, chunk, queries, block, scores_);
      tag_keys(chunk);
      for (int64_t column = 0; column < block.size(); column += kLanes) weigh(head, chunk, block, column);
      sum_over_keys(scores_, chunk, block, values_, sums_);
    });

    for (int64_t query = 0; query < block.size(); ++query) {
      scale_sum(query, 1 / total_[query]);
      log_sum_exp(head)[block.begin + query] = highest_[query] + std::log(total_[query]);
    }
    narrow_rows(sums_, block.size(), 1, of_head(job_.out, head).from(block.begin, 0));
  }

  // Turns a vector of queries' scores into weights, relative to the highest score so far.
  void weigh(int64_t head, Range chunk, Range block, int64_t column) {
    const Range queries = block.piece(block.begin + column, kLanes);
    const Rows scores = scores_.from(0, column);
    const Range rows = hide(scores, chunk, queries);
    const Floats scale = splat(job_.scale);
    const Floats highest_before = load(&highest_[column]);
    Floats highest = highest_before;
    for (int64_t row = rows.begin; row < rows.end; ++row)
      highest = hn::Max(highest, load(scores[row]) * scale);

    const bool drops = !job_.hash.keeps_all();
    const Mask mask = mask_of(head, queries.begin);
    Floats total = splat(0);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Floats weight = exponential(load(scores[row]) * scale - highest);
      total = total + weight;
      store(drops ? weight * dropout_factors(mask, row) : weight, scores[row]);
    }

    std::array<float, kLanes> decay;
    store(exponential(highest_before - highest), decay.data());
    store(hn::MulAdd(load(&total_[column]), load(decay.data()), total), &total_[column]);
    store(highest, &highest_[column]);
    for (int64_t lane = 0; lane < queries.size(); ++lane) scale_sum(column + lane, decay[lane]);
  }

  void scale_sum(int64_t query, float factor) const {
    float* sum = sums_[query];
    for (int64_t i = 0, width = width_; i < width; i += kLanes) store(load(sum + i) * splat(factor), sum + i);
  }

  Rows keys_{}, values_{}, scores_{}, sums_{};
  float* queries_;
  std::array<float, kBlock> highest_{}, total_{};
};

enum class Wanted : uint8_t { All, Queries, KeysAndValues };

class Backward : Pass {
 public:
  Backward(const AttendBackwardJob& job, const Task& task, Wanted wanted)
      : Pass(job.forward, task), grads_(job), wanted_(wanted) {
    const int64_t all = job_.length * width_;
    const int64_t block = kBlock * width_;
    const int64_t panels = QueryPanels::size_for(job_.head_size, kBlock);
    const auto buffers =
        scratch(all, all, all, all, block, block, block, kScoreFloats, kScoreFloats, panels, panels);
    const auto* next = buffers.begin();
    for (Rows* rows :
         {&keys_, &values_, &grad_keys_, &grad_values_, &queries_, &grad_outs_, &grad_queries_}) {
      *rows = {*next++, width_};
    }
    for (Rows* rows : {&scores_, &grad_scores_}) *rows = {*next++, kScoreStride};
    query_panels_ = *next++;
    grad_out_panels_ = *next++;
  }

  void run() {
    widen_rows(of_kv_head(job_.key), job_.length, width_, keys_);
    widen_rows(of_kv_head(job_.value), job_.length, width_, values_);
    for_each_own_chunk([&](Range chunk) HWY_ATTR {
      std::fill_n(grad_keys_[chunk.begin], chunk.size() * width_, 0.0F);
      std::fill_n(grad_values_[chunk.begin], chunk.size() * width_, 0.0F);
    });
    for (int64_t first = 0; first < job_.length; first += kBlock) {
      if (wanted_ == Wanted::Queries && !owns(first / kBlock)) continue;
      expect_block(first + kBlock, {job_.query, grads_.grad_out, job_.out, grads_.grad_query});
      for (int64_t head = heads_.begin; head < heads_.end; ++head)
        go_back(head, tokens_.piece(first, kBlock));
    }
    for_each_own_chunk([&](Range chunk) HWY_ATTR {
      const int64_t key = chunk.begin;
      narrow_rows(grad_keys_.from(key, 0), chunk.size(), job_.scale,
                  of_kv_head(grads_.grad_key).from(key, 0));
      narrow_rows(grad_values_.from(key, 0), chunk.size(), 1, of_kv_head(grads_.grad_value).from(key, 0));
    });
  }

 private:
  bool owns(int64_t index) const { return index % task_.parts == task_.part; }

  template <class Body>
  void for_each_own_chunk(const Body& body) const {
    if (wanted_ == Wanted::Queries) return;
    for (int64_t first = task_.part * kChunk; first < job_.length; first += task_.parts * kChunk) {
      body(tokens_.piece(first, kChunk));
    }
  }

  void go_back(int64_t head, Range block) {
    const QueryPanels queries(query_panels_, job_.head_size);
    const QueryPanels grad_outs(grad_out_panels_, job_.head_size);
    load_block(of_head(job_.query, head), block, queries_, queries);
    load_block(of_head(grads_.grad_out, head), block, grad_outs_, grad_outs);
    load_statistics(head, block);
    std::fill_n(grad_queries_.data, block.size() * width_, 0.0F);

    for_each_chunk(block, [&](Range chunk) HWY_ATTR {
      if (wanted_ == Wanted::KeysAndValues && !owns(chunk.begin / kChunk)) return;
      dot_products(keys_, chunk, queries, block, scores_);
      dot_products(values_, chunk, grad_outs, block, grad_scores_);
      tag_keys(chunk);
      for (int64_t column = 0; column < block.size(); column += kLanes)
        undo_softmax(head, chunk, block, column);
      if (wanted_ != Wanted::KeysAndValues) sum_over_keys(grad_scores_, chunk, block, keys_, grad_queries_);
      if (wanted_ == Wanted::Queries) return;
      sum_over_queries(grad_scores_, chunk, block, queries_, grad_keys_);
      sum_over_queries(scores_, chunk, block, grad_outs_, grad_values_);
    });

    if (wanted_ == Wanted::KeysAndValues) return;
    narrow_rows(grad_queries_, block.size(), job_.scale,
                of_head(grads_.grad_query, head).from(block.begin, 0));
  }

  // One product reads them by rows, and another by columns.
  void load_block(const Matrix& matrix, Range block, Rows rows, const QueryPanels& panels) const {
    widen_rows(matrix.from(block.begin, 0), block.size(), width_, rows);
    pack_panels(matrix.from(block.begin, 0).transposed(), block.size(), panels);
  }

  void load_statistics(int64_t head, Range block) {
    std::copy_n(log_sum_exp(head) + block.begin, block.size(), log_sum_exp_.data());
    const Rows outs = grad_queries_;  // Not yet in use.
    widen_rows(of_head(job_.out, head).from(block.begin, 0), block.size(), width_, outs);
    for (int64_t query = 0; query < block.size(); ++query) {
      Floats sum = splat(0);
      for (int64_t i = 0; i < width_; i += kLanes) {
        sum = hn::MulAdd(load(outs[query] + i), load(grad_outs_[query] + i), sum);
      }
      expected_[query] = sum_of(sum);
    }
  }

  // For a vector of queries: scores become probabilities after dropout, and their gradients those of the
  // scores.
  void undo_softmax(int64_t head, Range chunk, Range block, int64_t column) const {
    const Range queries = block.piece(block.begin + column, kLanes);
    const Rows scores = scores_.from(0, column);
    const Rows grads = grad_scores_.from(0, column);
    const Range rows = hide(scores, chunk, queries);
    clear_outside(rows, chunk, grads);

    const bool drops = !job_.hash.keeps_all();
    const Mask mask = mask_of(head, queries.begin);
    const Floats scale = splat(job_.scale);
    const Floats log_sum_exp = load(&log_sum_exp_[column]);
    const Floats expected = load(&expected_[column]);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Floats probability = exponential(load(scores[row]) * scale - log_sum_exp);
      const Floats factor = drops ? dropout_factors(mask, row) : splat(1);
      store(probability * factor, scores[row]);
      store(probability * hn::MulSub(load(grads[row]), factor, expected), grads[row]);
    }
  }

  const AttendBackwardJob& grads_;
  Wanted wanted_;
  Rows keys_{}, values_{}, grad_keys_{}, grad_values_{};
  Rows queries_{}, grad_outs_{}, grad_queries_{};
  Rows scores_{}, grad_scores_{};
  float* query_panels_;
  float* grad_out_panels_;
  std::array<float, kBlock> log_sum_exp_{};
  std::array<float, kBlock> expected_{};  // A query's mean, under its probabilities, of their gradients.
};

template <class Body>
void for_each_task(const AttendJob& job, int64_t parts, const Body& body) {
  parallel_for(job.samples * job.kv_heads * parts, 1, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t i = begin; i < end; ++i) {
      body(Task{i / parts / job.kv_heads, i / parts % job.kv_heads, i % parts, parts});
    }
  });
}

// The time that the threads take when each KV head is cut into parts, in units of one whole head.
double duration(const AttendJob& job, int64_t parts) {
  const int64_t rounds = ceil_div(job.samples * job.kv_heads * parts, thread_count());
  return static_cast<double>(rounds) / static_cast<double>(parts);
}

// Every part widens all the keys, so more parts must be clearly better.
int64_t best_parts(const AttendJob& job, int64_t unit) {
  int64_t best = 1;
  for (int64_t parts = 2; parts <= std::min<int64_t>(thread_count(), job.length / unit); ++parts) {
    if (duration(job, parts) < 0.85 * duration(job, best)) best = parts;
  }
  return best;
}

void attend(const AttendJob& job) {
  for_each_task(job, best_parts(job, kBlock), [&](const Task& task) HWY_ATTR { Forward(job, task).run(); });
}

void attend_backward(const AttendBackwardJob& job) {
  const auto pass = [&](Wanted wanted, int64_t parts) HWY_ATTR {
    for_each_task(job.forward, parts, [&](const Task& task) HWY_ATTR { Backward(job, task, wanted).run(); });
  };
  // Apart, the gradients take seven products and two softmaxes. Together they take five and one.
  constexpr double kCostApart = 1.5;
  const int64_t parts = best_parts(job.forward, kChunk);
  if (duration(job.forward, 1) <= kCostApart * duration(job.forward, parts)) return pass(Wanted::All, 1);
  pass(Wanted::KeysAndValues, parts);
  pass(Wanted::Queries, parts);
}

}  // namespace
}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fullbore::kernels::cpu {

HWY_EXPORT(attend);
HWY_EXPORT(attend_backward);

void run(const AttendJob& job) { HWY_DYNAMIC_DISPATCH(attend)(job); }
void run(const AttendBackwardJob& job) { HWY_DYNAMIC_DISPATCH(attend_backward)(job); }

}  // namespace fullbore::kernels::cpu
#endif
