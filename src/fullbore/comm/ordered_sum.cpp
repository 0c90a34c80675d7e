#include "fullbore/comm/ordered_sum.h"

#include <ATen/OpMathType.h>

#include <algorithm>
#include <span>

namespace fullbore {

void sum_in_order(const Group& group, const at::Tensor& terms, const std::vector<int>& order,
                  const at::Tensor& sum, bool adds) {
  // The terms travel a few at a time, in buffers that do not grow with them and on a CPU stay in its cache.
  const int64_t elements_a_round = terms.is_cpu() ? 1 << 19 : 1 << 24;
  const int64_t ranks = group.size();
  const int64_t stride = std::clamp<int64_t>(elements_a_round / ranks, 1, std::max<int64_t>(sum.numel(), 1));
  const at::Tensor buffers = terms.new_empty({2, ranks * stride});
  const std::vector<int64_t> one_each(ranks, 1);

  for (int64_t first = 0; first < sum.numel(); first += stride) {
    const at::Tensor part = sum.slice(0, first, first + stride);
    const auto buffer = [&](int index) {
      return buffers[index].narrow(0, 0, ranks * part.numel()).view({ranks, -1});
    };
    const at::Tensor sent = buffer(0).copy_(terms.view({ranks, -1}).narrow(1, first, part.numel()));
    const at::Tensor received = buffer(1);
    group.all_to_all(sent, one_each, received, one_each);
    const at::Tensor total = (adds ? part : received[order.front()]).to(at::toOpMathType(sum.scalar_type()));
    for (const int rank : std::span(order).subspan(adds ? 0 : 1)) total.add_(received[rank]);
    if (!total.is_same(part)) part.copy_(total);
  }
}

}  // namespace fullbore
