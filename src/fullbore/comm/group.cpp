#include "fullbore/comm/group.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include <condition_variable>
#include <mutex>
#include <numeric>

#include "fullbore/base/arithmetic.h"
#include "fullbore/base/error.h"
#include "fullbore/comm/backend.h"
#include "fullbore/comm/ordered_sum.h"
#include "fullbore/comm/peer_error.h"

namespace fullbore {
namespace {

// The tensor's elements in a row, without its autograd history.
at::Tensor flat(const at::Tensor& tensor) {
  FULLBORE_ASSERT(tensor.is_contiguous(), "A group takes contiguous tensors, not sizes ", tensor.sizes(),
                  " with strides ", tensor.strides());
  return tensor.detach().as_strided({tensor.numel()}, {1});
}

// The same for a tensor that is only moved. Types that Gloo or NCCL does not know go as bytes.
at::Tensor cargo(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  const bool known = type == at::kFloat || type == at::kDouble || type == at::kHalf ||
                     type == at::kBFloat16 || type == at::kInt || type == at::kLong || type == at::kChar;
  return known ? flat(tensor) : flat(tensor).view(at::kByte);
}

// Where the back end can write what is meant for `tensor`: the tensor itself, if it can reach it.
at::Tensor landing(const at::Tensor& tensor, at::Device reachable) {
  if (tensor.device().type() == reachable.type()) return tensor;
  return at::empty(tensor.sizes(), tensor.options().device(reachable));
}

// Shared memory adds in the order of the ranks. Gloo's order depends on an element's place, and it rounds
// each partial sum of 16-bit numbers, so it only moves the terms.
bool is_gloo(const Group::Connection& connection) { return connection.backend().getBackendName() == "gloo"; }

void sum_in_parts(const Group& group, const at::Tensor& terms) {
  const int64_t count = terms.numel();
  const at::Tensor padded = at::constant_pad_nd(terms, {0, round_up(count, group.size()) - count});
  group.all_gather(group.reduce_scatter(padded), padded);
  terms.copy_(padded.narrow(0, 0, count));
}

void copy_back(const at::Tensor& tensor, const at::Tensor& landed) {
  if (!landed.is_same(tensor)) tensor.copy_(landed);
}

}  // namespace

// Gloo ignores a back end's abort(), so the call that waits is woken here. This is apart from the connection
// because an abandoned collective may end after it.
struct Group::Connection::Waiter {
  std::mutex mutex;
  std::condition_variable changed;
  std::optional<Time> aborted_at;
  Work transfer;
};

Group::Connection::Connection(c10::intrusive_ptr<c10d::Backend> backend, at::Device reachable,
                              std::string name, std::vector<int> ranks)
    : backend_(std::move(backend)),
      reachable_(reachable),
      name_(std::move(name)),
      ranks_(std::move(ranks)),
      waiter_(std::make_shared<Waiter>()) {
  if (ranks_.empty()) {
    ranks_.resize(backend_->getSize());
    std::iota(ranks_.begin(), ranks_.end(), 0);
  }
  FULLBORE_ASSERT(std::ssize(ranks_) == backend_->getSize(), "Ranks ", join(ranks_), " for a group of ",
                  backend_->getSize());
}

void Group::Connection::call(const char* operation, std::optional<int> peer,
                             const std::function<Work()>& start) {
  std::string cause = "the group was aborted";
  try {
    if (!aborted_at()) {
      const Work work = start();
      // A GPU's back end only queues, and our own has finished already.
      if (!reachable_.is_cpu() || work->isCompleted()) {
        work->wait();
        return;
      }
      if (peer ? finish_transfer(work) : finish_collective(work)) return;
    }
  } catch (const InternalError&) {
    throw;
  } catch (const PeerError& error) {
    cause = cat("rank ", ranks_[error.member()], " ", error.fate());
  } catch (const c10::Error& error) {
    cause = error.what_without_backtrace();
  } catch (const std::exception& error) {
    cause = error.what();
  }
  throw RunError(cat(operation, peer ? cat(" rank ", ranks_[*peer]) : cat(" among ranks ", join(ranks_)),
                     name_.empty() ? "" : cat(" (", name_, ")"), " failed: ", cause,
                     cause.ends_with('.') ? "" : "."));
}

// Gloo's transfers advance only within wait(), and each can be aborted by itself.
bool Group::Connection::finish_transfer(const Work& work) {
  std::unique_lock lock(waiter_->mutex);
  if (waiter_->aborted_at) return false;
  waiter_->transfer = work;
  lock.unlock();
  const bool finished = work->wait();
  lock.lock();
  waiter_->transfer.reset();
  return finished;
}

// Its collectives run on threads of their own and cannot be stopped, only abandoned.
bool Group::Connection::finish_collective(const Work& work) {
  const auto future = work->getFuture();
  future->addCallback([waiter = waiter_](c10::ivalue::Future& /*future*/) {
    const std::scoped_lock lock(waiter->mutex);
    waiter->changed.notify_all();
  });
  std::unique_lock lock(waiter_->mutex);
  waiter_->changed.wait(lock, [&] { return future->completed() || waiter_->aborted_at; });
  lock.unlock();
  return future->completed() && work->wait();
}

void Group::Connection::abort() {
  {
    const std::scoped_lock lock(waiter_->mutex);
    if (waiter_->aborted_at) return;
    waiter_->aborted_at = std::chrono::steady_clock::now();
    if (waiter_->transfer) waiter_->transfer->abort();
  }
  waiter_->changed.notify_all();
  backend_->abort();
}

std::optional<Group::Connection::Time> Group::Connection::aborted_at() const {
  const std::scoped_lock lock(waiter_->mutex);
  return waiter_->aborted_at;
}

Group make_group(c10::intrusive_ptr<c10d::Backend> backend, at::Device reachable, std::string name,
                 std::vector<int> ranks) {
  return Group(
      std::make_shared<Group::Connection>(std::move(backend), reachable, std::move(name), std::move(ranks)));
}

int Group::rank() const { return connection_ ? connection_->backend().getRank() : 0; }

int Group::size() const { return connection_ ? connection_->backend().getSize() : 1; }

at::Tensor Group::own_part(const at::Tensor& whole) const {
  FULLBORE_ASSERT(whole.size(0) % size() == 0, size(), " ranks cannot share sizes ", whole.sizes());
  const int64_t rows = whole.size(0) / size();
  return whole.narrow(0, rank() * rows, rows);
}

void Group::all_reduce(const at::Tensor& tensor) const {
  if (size() == 1 || tensor.numel() == 0) return;
  const at::Tensor terms = flat(tensor);
  const bool order_matters = size() > 2 && terms.is_floating_point();
  if (order_matters && is_gloo(*connection_)) return sum_in_parts(*this, terms);
  std::vector sums{terms.to(connection_->reachable())};
  connection_->call("A sum", std::nullopt, [&] { return connection_->backend().allreduce(sums); });
  copy_back(terms, sums[0]);
}

at::Tensor Group::all_gather(const at::Tensor& tensor) const {
  at::DimVector sizes{size()};
  sizes.append(tensor.sizes().begin(), tensor.sizes().end());
  at::Tensor stacked = at::empty(sizes, tensor.options());
  all_gather(tensor, stacked);
  return stacked;
}

void Group::all_gather(const at::Tensor& own, const at::Tensor& whole) const {
  if (size() == 1 || own.numel() == 0) {
    if (own.const_data_ptr() != whole.const_data_ptr()) flat(whole).copy_(flat(own));
    return;
  }
  const at::Tensor all = cargo(whole);
  at::Tensor given = cargo(own).to(connection_->reachable());
  at::Tensor landed = landing(all, connection_->reachable());
  connection_->call("A gather", std::nullopt,
                    [&] { return connection_->backend()._allgather_base(landed, given); });
  copy_back(all, landed);
}

at::Tensor Group::reduce_scatter(const at::Tensor& whole) const {
  at::Tensor own = own_part(whole.detach());
  if (size() == 1 || whole.numel() == 0) return own;
  if (is_gloo(*connection_)) {  // Whose own is also an all-reduce, which moves twice as much.
    std::vector<int> ranks(size());
    std::iota(ranks.begin(), ranks.end(), 0);
    sum_in_order(*this, flat(whole), ranks, flat(own), /*adds=*/false);
    return own;
  }
  at::Tensor terms = flat(whole).to(connection_->reachable());
  at::Tensor sums = own_part(terms);
  connection_->call("A scattered sum", std::nullopt,
                    [&] { return connection_->backend()._reduce_scatter_base(sums, terms); });
  if (sums.device() != own.device()) flat(own).copy_(sums);
  return own;
}

void Group::all_to_all(const at::Tensor& sent, const std::vector<int64_t>& sent_rows,
                       const at::Tensor& received, const std::vector<int64_t>& received_rows) const {
  if (size() == 1) return all_gather(sent, received);
  // In bytes, which every back end knows.
  const auto in_bytes = [](const at::Tensor& tensor, std::vector<int64_t> rows) {
    for (int64_t& count : rows)
      count *= c10::multiply_integers(tensor.sizes().slice(1)) * tensor.element_size();
    return rows;
  };
  std::vector<int64_t> given_bytes = in_bytes(sent, sent_rows);
  std::vector<int64_t> landed_bytes = in_bytes(received, received_rows);
  const at::Tensor target = flat(received).view(at::kByte);
  at::Tensor given = flat(sent).view(at::kByte).to(connection_->reachable());
  at::Tensor landed = landing(target, connection_->reachable());
  connection_->call("An all-to-all", std::nullopt, [&] {
    return connection_->backend().alltoall_base(landed, given, landed_bytes, given_bytes);
  });
  copy_back(target, landed);
}

std::vector<int64_t> Group::exchange_counts(std::vector<int64_t> counts) const {
  std::vector<int64_t> theirs(counts.size());
  const auto by_rank = [&](std::vector<int64_t>& values) {
    return at::from_blob(values.data(), {size(), std::ssize(values) / size()}, at::kLong);
  };
  const std::vector<int64_t> one_each(size(), 1);
  all_to_all(by_rank(counts), one_each, by_rank(theirs), one_each);
  return theirs;
}

void Group::barrier() const {
  if (size() == 1) return;
  const at::Device device = connection_->reachable();
  c10d::BarrierOptions options{.device = device};
  if (!device.is_cpu() && device.has_index()) options.device_ids = {device.index()};
  connection_->call("A barrier", std::nullopt, [&] { return connection_->backend().barrier(options); });
}

void Group::send(const at::Tensor& tensor, int to) const {
  FULLBORE_ASSERT(to >= 0 && to < size() && to != rank(), "Rank ", rank(), " of ", size(), " cannot send to ",
                  to);
  std::vector tensors{cargo(tensor).to(connection_->reachable())};
  connection_->call("Sending to", to, [&] { return connection_->backend().send(tensors, to, /*tag=*/0); });
}

void Group::receive(const at::Tensor& tensor, int from) const {
  FULLBORE_ASSERT(from >= 0 && from < size() && from != rank(), "Rank ", rank(), " of ", size(),
                  " cannot receive from ", from);
  const at::Tensor target = cargo(tensor);
  std::vector landed{landing(target, connection_->reachable())};
  connection_->call("Receiving from", from,
                    [&] { return connection_->backend().recv(landed, from, /*tag=*/0); });
  copy_back(target, landed[0]);
}

void Group::abort() const {
  if (connection_) connection_->abort();
}

}  // namespace fullbore
