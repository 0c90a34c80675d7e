#include "fullbore/comm/channel.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <span>
#include <thread>

#include "fullbore/base/error.h"

// A message travels as its *manifest* and then each tensor that has elements. The manifest is a list of
// words: its own length, the number of tensors, and for each either kUndefined or its type, requires_grad,
// dimensions and sizes. A receive must know its size, so the first kOpeningWords go alone; that is all of
// most manifests.
namespace fullbore {
namespace {

using Manifest = std::vector<int64_t>;

constexpr int kSender = 0;
constexpr int kReceiver = 1;
constexpr size_t kOpeningWords = 32;
constexpr int64_t kUndefined = -1;

at::Tensor as_tensor(std::span<int64_t> words) {
  return at::from_blob(words.data(), {std::ssize(words)}, at::kLong);
}

bool has_elements(const at::Tensor& tensor) { return tensor.defined() && tensor.numel() > 0; }

Manifest describe(const Message& message) {
  Manifest words{0, std::ssize(message)};
  for (const at::Tensor& tensor : message) {
    if (!tensor.defined()) {
      words.push_back(kUndefined);
      continue;
    }
    words.insert(words.end(),
                 {static_cast<int64_t>(tensor.scalar_type()), tensor.requires_grad(), tensor.dim()});
    words.insert(words.end(), tensor.sizes().begin(), tensor.sizes().end());
  }
  words.resize(std::max(words.size(), kOpeningWords));
  words[0] = std::ssize(words);
  return words;
}

Message allocate(const Manifest& words, const Pool& pool) {
  const int64_t* next = &words[1];
  Message message(*next++);
  for (at::Tensor& tensor : message) {
    const int64_t type = *next++;
    if (type == kUndefined) continue;
    const bool requires_grad = *next++ != 0;
    const int64_t dimensions = *next++;
    tensor = pool.empty(at::IntArrayRef(next, dimensions), static_cast<at::ScalarType>(type));
    if (requires_grad) tensor.set_requires_grad(true);
    next += dimensions;
  }
  return message;
}

void send_message(const Group& group, std::span<int64_t> manifest, const Message& message) {
  group.send(as_tensor(manifest.first(kOpeningWords)), kReceiver);
  if (manifest.size() > kOpeningWords) group.send(as_tensor(manifest.subspan(kOpeningWords)), kReceiver);
  for (const at::Tensor& tensor : message) {
    if (!has_elements(tensor)) continue;
    claim(tensor);
    group.send(tensor.contiguous(), kReceiver);
  }
}

Message receive_message(const Group& group, const Pool& pool) {
  Manifest manifest(kOpeningWords);
  group.receive(as_tensor(manifest), kSender);
  manifest.resize(manifest[0]);
  if (manifest.size() > kOpeningWords)
    group.receive(as_tensor(std::span(manifest).subspan(kOpeningWords)), kSender);
  Message message = allocate(manifest, pool);
  for (const at::Tensor& tensor : message) {
    if (has_elements(tensor)) group.receive(tensor, kSender);
  }
  return message;
}

void check_end(const Group& group, int end) {
  FULLBORE_ASSERT(group.size() == 2 && group.rank() == end, "This end of a channel is rank ", end,
                  " of 2, not ", group.rank(), " of ", group.size());
}

}  // namespace

Message Delivery::take() && {
  arrival_.wait();
  for (const at::Tensor& tensor : *message_) claim(tensor);
  return std::move(*message_);
}

Sender::Sender(Group group, at::Device device, std::chrono::microseconds max_delay,
               std::chrono::microseconds latency)
    : group_(std::move(group)), latency_(latency), stream_(device, max_delay) {
  check_end(group_, kSender);
}

Sender::~Sender() {
  if (!last_.ready()) group_.abort();
}

Event Sender::post(Message message) {
  Manifest manifest = describe(message);
  // Only the data is held: a graph must not end its life on the stream's thread.
  for (at::Tensor& tensor : message) {
    if (tensor.defined()) tensor = tensor.detach();
  }
  const auto due = std::chrono::steady_clock::now() + latency_;
  last_ =
      stream_.enqueue([this, due, manifest = std::move(manifest), message = std::move(message)]() mutable {
        std::this_thread::sleep_until(due);
        send_message(group_, manifest, message);
      });
  return last_;
}

Receiver::Receiver(Group group, Pool pool, std::chrono::microseconds max_delay)
    : group_(std::move(group)), pool_(std::move(pool)), stream_(pool_.device(), max_delay) {
  check_end(group_, kReceiver);
}

Receiver::~Receiver() {
  if (!last_.ready()) group_.abort();
}

Delivery Receiver::post() {
  auto message = std::make_shared<Message>();
  last_ = stream_.enqueue([this, message] { *message = receive_message(group_, pool_); });
  return {std::move(message), last_};
}

}  // namespace fullbore
