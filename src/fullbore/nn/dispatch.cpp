#include "fullbore/nn/dispatch.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

#include <numeric>
#include <utility>

#include "fullbore/base/arithmetic.h"
#include "fullbore/memory/stream.h"

namespace fullbore::nn {
namespace {

// Nothing hides the first wave's way out or the last one's way back, but each wave pays the latency.
constexpr int kWaves = 4;

// Which lots travel when. The lot of an expert and a run of the tokens has the number expert * runs + run.
struct Timetable {
  Timetable(int64_t experts, int ranks)
      : experts(experts),
        ranks(ranks),
        waves(ranks > 1 ? kWaves : 1),
        runs(ceil_div(waves, experts / ranks)) {}

  int64_t lots() const { return experts * runs; }
  Extent lots(int wave, int rank) const {
    return experts_of(rank, ranks, experts).times(runs).part(wave, waves);
  }

  // Of each choice, flattened.
  Tensor lots_of(const Tensor& choices) const {
    const int64_t tokens = choices.size(0);
    const Tensor run = at::arange(tokens, choices.options()).mul_(runs).floor_divide_(tokens);
    return (choices * runs).add_(run.unsqueeze(1)).flatten();
  }

  // Of each lot: its place in the order of waves, and of ranks within a wave.
  Tensor turns() const {
    std::vector<int64_t> turns(lots());
    int64_t next = 0;
    for (int wave = 0; wave < waves; ++wave) {
      for (int rank = 0; rank < ranks; ++rank) {
        const auto [begin, end] = lots(wave, rank);
        for (int64_t lot = begin; lot < end; ++lot) turns[lot] = next++;
      }
    }
    return at::tensor(turns, at::kLong);
  }

  int64_t experts;
  int ranks;
  int waves;
  int64_t runs;
};

// counts[ranks, lots], on the host, are the rows that each rank has of each lot.
Wave plan_wave(const Timetable& timetable, int index, int own_rank, const Tensor& counts, int64_t first_row) {
  const auto rows_of = [&](int sender, const Extent& lots) {
    const int64_t* own = counts.const_data_ptr<int64_t>() + sender * timetable.lots();
    return std::reduce(own + lots.begin, own + lots.end);
  };
  const Extent own_lots = timetable.lots(index, own_rank);
  Wave wave;
  for (int rank = 0; rank < timetable.ranks; ++rank) {
    wave.sent.push_back(rows_of(own_rank, timetable.lots(index, rank)));
    wave.received.push_back(rows_of(rank, own_lots));
  }
  wave.rows = {first_row, std::reduce(wave.sent.begin(), wave.sent.end(), first_row)};

  std::vector<int64_t> next_of_sender(timetable.ranks);
  std::exclusive_scan(wave.received.begin(), wave.received.end(), next_of_sender.begin(), int64_t{0});
  Extent rows;
  for (int64_t lot = own_lots.begin; lot < own_lots.end; ++lot) {
    rows.begin = rows.end;
    for (int sender = 0; sender < timetable.ranks; ++sender) {
      const int64_t first = next_of_sender[sender];
      next_of_sender[sender] += rows_of(sender, {lot, lot + 1});
      rows.end += wave.arrivals.emplace_back(Extent{first, next_of_sender[sender]}).size();
    }
    if (!rows.empty()) wave.lots.push_back({lot / timetable.runs, rows});
  }
  return wave;
}

enum class Order : uint8_t { ByLot, BySender };

// The rows of a wave, from the other order.
Tensor regroup(const Pass& pass, const Wave& wave, const Tensor& rows, Order order) {
  if (wave.lots.size() <= 1) return rows;
  std::vector<int64_t> sources(rows.size(0));
  int64_t by_lot = 0;
  for (const auto& [begin, end] : wave.arrivals) {
    for (int64_t by_sender = begin; by_sender < end; ++by_sender, ++by_lot) {
      if (order == Order::ByLot) {
        sources[by_lot] = by_sender;
      } else {
        sources[by_sender] = by_lot;
      }
    }
  }
  Tensor regrouped = pass.empty_like(rows);
  pass.kernels().gather_rows(rows, upload(at::tensor(sources, at::kLong), rows.device()), regrouped);
  return regrouped;
}

// The task owns all that it touches, whatever becomes of the pass.
Event start_all_to_all(Lane& lane, const Tensor& sent, const std::vector<int64_t>& sent_rows,
                       const Tensor& received, const std::vector<int64_t>& received_rows) {
  return lane.start([=](const Group& group) {
    claim(sent);
    claim(received);
    group.all_to_all(sent, sent_rows, received, received_rows);
  });
}

}  // namespace

Dispatch plan_dispatch(const Pass& pass, const Tensor& choices, int64_t experts) {
  Lane& lane = pass.peers.experts;
  const Timetable timetable(experts, lane.size());
  const Tensor lots = timetable.lots_of(choices);
  const Tensor counts = lots.new_zeros({lane.size(), timetable.lots()});
  counts[lane.rank()].scatter_add_(0, lots, lots.new_ones(lots.sizes()));
  Event counted;
  if (lane.size() > 1)
    counted = lane.start([counts](const Group& group) { group.all_gather(group.own_part(counts), counts); });

  const Tensor turns = upload(timetable.turns(), lots.device()).index_select(0, lots);
  const Tensor choice_of_row = turns.argsort(/*stable=*/true, 0, /*descending=*/false);
  const Tensor row_of_choice =
      pass.empty_like(lots).scatter_(0, choice_of_row, at::arange(lots.numel(), lots.options()));
  Dispatch dispatch{.token_of_row = choice_of_row.floor_divide(choices.size(1)),
                    .rows_of_token = row_of_choice.view_as(choices)};

  lane.wait(counted);
  const Tensor host_counts = counts.cpu();
  for (int wave = 0; wave < timetable.waves; ++wave) {
    const int64_t first_row = wave > 0 ? dispatch.waves.back().rows.end : 0;
    dispatch.waves.push_back(plan_wave(timetable, wave, lane.rank(), host_counts, first_row));
  }
  return dispatch;
}

Tensor round_trip(const Pass& pass, const std::vector<Wave>& waves, const Tensor& rows,
                  const ExpertWork& work) {
  Lane& lane = pass.peers.experts;
  Tensor answers = pass.empty_like(rows);
  if (lane.size() == 1) {
    work(0, rows, answers);
    return answers;
  }

  std::vector<std::pair<Tensor, Event>> incoming;
  incoming.reserve(waves.size());
  for (const Wave& wave : waves) {
    const Tensor landing = pass.empty({std::reduce(wave.received.begin(), wave.received.end()), rows.size(1)},
                                      rows.scalar_type());
    incoming.emplace_back(landing,
                          start_all_to_all(lane, wave.rows.in(rows), wave.sent, landing, wave.received));
  }
  Event returned;
  for (size_t index = 0; index < waves.size(); ++index) {
    const Wave& wave = waves[index];
    const auto [landing, arrived] = std::move(incoming[index]);
    lane.wait(arrived);
    const Tensor out = pass.empty_like(landing);
    if (!wave.lots.empty()) work(index, regroup(pass, wave, landing, Order::ByLot), out);
    returned = start_all_to_all(lane, regroup(pass, wave, out, Order::BySender), wave.received,
                                wave.rows.in(answers), wave.sent);
  }
  lane.wait(returned);
  return answers;
}

}  // namespace fullbore::nn
