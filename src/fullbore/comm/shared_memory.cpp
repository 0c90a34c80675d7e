#include "fullbore/comm/shared_memory.h"

#include <memory>
#include <string>
#include <vector>

#include "fullbore/base/error.h"
#include "fullbore/comm/exchange.h"
#include "fullbore/comm/peer_error.h"
#include "fullbore/comm/segment.h"

namespace fullbore {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;

constexpr const char* kAddressKey = "shared-memory-address";

class FinishedWork final : public c10d::Work {
 public:
  FinishedWork() { finish(); }
};

Work finished() { return c10::make_intrusive<FinishedWork>(); }

Exchange::Data data_of(const at::Tensor& tensor) {
  FULLBORE_ASSERT(tensor.is_cpu() && tensor.is_contiguous(), "Shared memory takes contiguous CPU tensors");
  return {{static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()}, tensor.scalar_type()};
}

std::vector<Exchange::Data> parts_of(const at::Tensor& tensor, const std::vector<int64_t>& rows) {
  std::vector<Exchange::Data> parts;
  parts.reserve(rows.size());
  for (const at::Tensor& part : tensor.split_with_sizes(rows)) parts.push_back(data_of(part));
  return parts;
}

template <class Item>
Item& only(std::vector<Item>& items) {
  FULLBORE_ASSERT(items.size() == 1, "Shared memory takes one tensor a call, not ", items.size());
  return items.front();
}

class SharedMemoryBackend final : public c10d::Backend {
 public:
  SharedMemoryBackend(std::unique_ptr<Segment> segment, bool strict)
      : Backend(segment->member(), segment->members()),
        segment_(std::move(segment)),
        exchange_(*segment_, strict) {}

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature
  const std::string getBackendName() const override { return "fullbore-shm"; }

  Work send(Tensors& tensors, int to, int tag) override {
    FULLBORE_ASSERT(tag == 0, "Shared memory matches messages in order, without tags");
    exchange_.send(data_of(only(tensors)), to);
    return finished();
  }

  Work recv(Tensors& tensors, int from, int tag) override {
    FULLBORE_ASSERT(tag == 0, "Shared memory matches messages in order, without tags");
    exchange_.receive(data_of(only(tensors)), from);
    return finished();
  }

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    FULLBORE_ASSERT(options.reduceOp.op_ == c10d::ReduceOp::SUM, "Shared memory reduces only by summing");
    exchange_.all_reduce(data_of(only(tensors)));
    return finished();
  }

  Work allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::AllgatherOptions& /*options*/) override {
    return gather_into(only(outputs), only(inputs));
  }

  Work _allgather_base(at::Tensor& output, at::Tensor& input,
                       const c10d::AllgatherOptions& /*options*/) override {
    return gather_into(output.view({getSize(), input.numel()}).unbind(), input);
  }

  Work _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                            const c10d::ReduceScatterOptions& options) override {
    FULLBORE_ASSERT(options.reduceOp.op_ == c10d::ReduceOp::SUM, "Shared memory reduces only by summing");
    FULLBORE_ASSERT(output.data_ptr() == input.view({getSize(), output.numel()})[getRank()].data_ptr(),
                    "Shared memory scatters a sum only in place");
    exchange_.reduce_scatter(data_of(input));
    return finished();
  }

  Work alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                     std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& /*options*/) override {
    FULLBORE_ASSERT(std::ssize(output_rows) == getSize() && std::ssize(input_rows) == getSize(),
                    "An all-to-all needs a count for each rank");
    exchange_.all_to_all(parts_of(input, input_rows), parts_of(output, output_rows));
    return finished();
  }

  Work barrier(const c10d::BarrierOptions& /*options*/) override {
    exchange_.barrier();
    return finished();
  }

  void abort() override { segment_->break_group(getRank(), Segment::Fate::kAborted); }

 private:
  Work gather_into(const Tensors& outputs, const at::Tensor& input) {
    FULLBORE_ASSERT(std::ssize(outputs) == getSize(), outputs.size(), " outputs for ", getSize(), " ranks");
    std::vector<Exchange::Data> places;
    for (const at::Tensor& output : outputs) {
      FULLBORE_ASSERT(output.numel() == input.numel() && output.dtype() == input.dtype(),
                      "A gather's outputs must be like its input");
      places.push_back(data_of(output));
    }
    exchange_.all_gather(data_of(input), places);
    return finished();
  }

  std::unique_ptr<Segment> segment_;
  Exchange exchange_;
};

std::string await_address(c10d::Store& store, std::chrono::milliseconds timeout) {
  try {
    store.wait({kAddressKey}, timeout);
    return store.get_to_str(kAddressKey);
  } catch (const c10::Error& error) {
    throw PeerError(0, cat("did not answer: ", error.what_without_backtrace()));
  }
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> connect_shared_memory(const c10::intrusive_ptr<c10d::Store>& store,
                                                        int rank, int size, std::chrono::milliseconds timeout,
                                                        bool strict) {
  FULLBORE_ASSERT(rank >= 0 && rank < size && timeout.count() > 0, "Rank ", rank, " of ", size,
                  " with a timeout of ", timeout.count(), " ms");
  const Segment::Options options{rank, size, Exchange::payload_bytes(size), timeout};
  try {
    auto segment = rank == 0 ? std::make_unique<Segment>(options)
                             : std::make_unique<Segment>(options, await_address(*store, timeout));
    if (rank == 0) store->set(kAddressKey, segment->address());
    segment->join();
    return c10::make_intrusive<SharedMemoryBackend>(std::move(segment), strict);
  } catch (const PeerError& error) {
    throw RunError(
        cat("Connecting a group of ", size, " through shared memory failed: its ", error.what(), "."));
  }
}

}  // namespace fullbore
