// Causal attention, a *block* of queries against a *chunk* of keys at a time. Their scores are held as
// [key, query], so that the softmax's maxima and sums run down the vectors and never across them.
#if defined(FULLBORE_SIMD_ATTENTION_PASS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULLBORE_SIMD_ATTENTION_PASS_INL_H
#undef FULLBORE_SIMD_ATTENTION_PASS_INL_H
#else
#define FULLBORE_SIMD_ATTENTION_PASS_INL_H
#endif

#include <initializer_list>
#include <limits>

#include "fullbore/kernels/cpu/simd/mask-inl.h"
#include "fullbore/kernels/cpu/simd/pack-inl.h"
#include "fullbore/kernels/cpu/simd/range.h"

HWY_BEFORE_NAMESPACE();
namespace fullbore::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kBlock = 64;
inline constexpr int64_t kChunk = 16 * kStripRows;
inline constexpr int64_t kScoreStride = kBlock + kLineFloats;
inline constexpr int64_t kScoreFloats = kChunk * kScoreStride;

using QueryPanels = Panels<kPanelColumns>;

// A thread's work at one time: of one KV head, every `parts`-th block or chunk.
struct Task {
  int64_t sample;
  int64_t kv_head;
  int64_t part;
  int64_t parts;
};

// What forward and backward both do for a task.
class Pass {
 protected:
  Pass(const AttendJob& job, const Task& task)
      : job_(job),
        task_(task),
        tokens_{0, job.length},
        heads_{task.kv_head * (job.heads / job.kv_heads), (task.kv_head + 1) * (job.heads / job.kv_heads)},
        width_(round_up(job.head_size, kPanelColumns)) {}

  // [S, D] of a tensor shaped like the query, and of one shaped like the key.
  Matrix of_head(Array tensor, int64_t head) const { return slice(tensor, head, job_.heads); }
  Matrix of_kv_head(Array tensor) const { return slice(tensor, task_.kv_head, job_.kv_heads); }

  float* log_sum_exp(int64_t head) const {
    return job_.log_sum_exp + (task_.sample * job_.heads + head) * job_.length;
  }

  // Has the products to come fetch a block of each tensor, for all the task's heads.
  void expect_block(int64_t first, std::initializer_list<Array> tensors) {
    if (first >= job_.length) return;
    int rank = 0;
    for (const Array& tensor : tensors) {
      lookahead_.expect(rank++, {of_head(tensor, heads_.begin).from(first, 0),
                                 tokens_.piece(first, kBlock).size(), heads_.size() * job_.head_size});
    }
  }

  // A query's own window, which ends where its document starts.
  int64_t window_of(int64_t query) const {
    if (job_.positions == nullptr) return job_.window;
    return std::min(job_.window - 1, job_.positions[task_.sample * job_.length + query]) + 1;
  }

  // It never falls from one query to the next.
  int64_t first_key_of(int64_t query) const { return query - window_of(query) + 1; }

  Range keys_seen_by(Range queries) const { return {first_key_of(queries.begin), queries.end}; }

  Range queries_that_see(Range keys, Range block) const {
    Range queries = Range{keys.begin, keys.end + job_.window - 1}.within(block);
    while (!queries.empty() && first_key_of(queries.end - 1) >= keys.end) --queries.end;
    return queries;
  }

  template <class Body>
  void for_each_chunk(Range block, const Body& body) const {
    const Range keys = keys_seen_by(block).within(tokens_);
    for (int64_t first = keys.begin / kChunk * kChunk; first < keys.end; first += kChunk) {
      body(keys.piece(first, kChunk));
    }
  }

  // products[key, query] = rows[key] . panels[query], at least where the query sees the key.
  void dot_products(Rows rows, Range chunk, const QueryPanels& panels, Range block, Rows products) {
    for (int64_t column = 0; column < block.size(); column += kPanelColumns) {
      const Range keys = keys_seen_by(block.piece(block.begin + column, kPanelColumns)).within(chunk);
      for (int64_t key = keys.begin; key < keys.end; key += kStripRows) {
        multiply_tile(rows.from(key, 0).strip(), keys.piece(key, kStripRows).size(), panels.at(column),
                      panels.depth, {products.from(key - chunk.begin, column)}, lookahead_);
      }
    }
  }

  // Takes one vector of queries through a chunk, and returns the rows of the keys that any of them sees.
  // Within those, a hidden key's score becomes -inf. Outside them, the scores become probabilities of zero.
  Range hide(Rows scores, Range chunk, Range queries) const {
    const Range seen = keys_seen_by(queries).within(chunk);
    const Range seen_by_all = Range{first_key_of(queries.end - 1), queries.begin + 1}.within(seen);
    const Ints window = windows_of(queries);
    for (const Range edge : {Range{seen.begin, seen_by_all.begin}, Range{seen_by_all.end, seen.end}}) {
      for (int64_t key = edge.begin; key < edge.end; ++key) {
        const Ints age = hn::BitCast(kI32, counting_from(queries.begin - key));
        const auto visible = hn::RebindMask(kF32, hn::AndNot(age < hn::Zero(kI32), age < window));
        float* row = scores[key - chunk.begin];
        store(hn::IfThenElse(visible, load(row), splat(-std::numeric_limits<float>::infinity())), row);
      }
    }
    const Range rows{seen.begin - chunk.begin, seen.end - chunk.begin};
    clear_outside(rows, chunk, scores);
    return rows;
  }

  static void clear_outside(Range rows, Range chunk, Rows column) {
    for (int64_t row = 0; row < rows.begin; ++row) store(splat(0), column[row]);
    for (int64_t row = rows.end; row < chunk.size(); ++row) store(splat(0), column[row]);
  }

  // sums[query] += weights[key, query] rows[key], over the chunk.
  void sum_over_keys(Rows weights, Range chunk, Range block, Rows rows, Rows sums) {
    for (int64_t query = 0; query < block.size(); query += kStripRows) {
      const Range queries = block.piece(block.begin + query, kStripRows);
      const Range keys = keys_seen_by(queries).within(chunk);
      add_product(weights.from(keys.begin - chunk.begin, query).transposed(), queries.size(),
                  rows.from(keys.begin, 0), keys.size(), sums.from(query, 0));
    }
  }

  // sums[key] += weights[key, query] rows[query], over the block.
  void sum_over_queries(Rows weights, Range chunk, Range block, Rows rows, Rows sums) {
    for (int64_t key = chunk.begin; key < chunk.end; key += kStripRows) {
      const Range keys = chunk.piece(key, kStripRows);
      const Range queries = queries_that_see(keys, block);
      const int64_t first = queries.begin - block.begin;
      add_product(weights.from(key - chunk.begin, first).strip(), keys.size(), rows.from(first, 0),
                  queries.size(), sums.from(key, 0));
    }
  }

  // The dropout mask of a vector of queries, which lacks only the key.
  Mask mask_of(int64_t head, int64_t first_query) const {
    return Mask(job_.hash)
        .with(same(job_.first_sample + task_.sample))
        .with(same(job_.first_head + head))
        .with(counting_from(first_query));
  }

  // A key's tag serves all of a block's queries.
  void tag_keys(Range chunk) {
    if (job_.hash.keeps_all()) return;
    for (int64_t row = 0; row < chunk.size(); row += kLanes) {
      hn::StoreU(Mask(job_.hash).tag(counting_from(chunk.begin + row)), kU32, &key_tags_[row]);
    }
  }

  HWY_INLINE Floats dropout_factors(const Mask& mask, int64_t row) const {
    return mask.with_tag(word(key_tags_[row])).factors();
  }

  const AttendJob& job_;
  Task task_;
  Range tokens_;
  Range heads_;
  int64_t width_;  // Of a row of D in the buffers.

 private:
  Matrix slice(Array tensor, int64_t head, int64_t heads) const {
    const int64_t stride = heads * job_.head_size;
    return {tensor + (task_.sample * job_.length * stride + head * job_.head_size), job_.length,
            job_.head_size, stride};
  }

  HWY_INLINE Ints windows_of(Range queries) const {
    if (job_.positions == nullptr) return hn::Set(kI32, static_cast<int32_t>(job_.window));
    std::array<int32_t, kLanes> windows{};
    for (int64_t lane = 0; lane < queries.size(); ++lane)
      windows[lane] = static_cast<int32_t>(window_of(queries.begin + lane));
    return hn::LoadU(kI32, windows.data());
  }

  void add_product(const Strip& strip, int64_t rows, Rows right, int64_t depth, Rows sums) {
    for (int64_t column = 0; depth > 0 && column < width_; column += kPanelColumns) {
      multiply_tile(strip, rows, right.from(0, column), depth, Destination::adding_to(sums.from(0, column)),
                    lookahead_);
    }
  }

  std::array<uint32_t, kChunk> key_tags_{};
  Lookahead lookahead_;
};

}  // namespace fullbore::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
