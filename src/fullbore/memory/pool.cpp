#include "fullbore/memory/pool.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "fullbore/base/arithmetic.h"
#include "fullbore/base/error.h"

namespace fullbore {
namespace {

constexpr int64_t kAlignment = 64;
// Larger buffers bypass malloc, which might keep what trim() gives back.
constexpr int64_t kMinMappedBytes = 256 << 10;
// All ones is a NaN in every floating-point type.
constexpr int kPoison = 0xff;

// Sixteen classes to each doubling, so at most a sixteenth is wasted.
int64_t size_class(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 16);
  return round_up(bytes, std::max(step, kAlignment));
}

void* allocate(int64_t bytes) {
  void* data = bytes < kMinMappedBytes
                   ? std::aligned_alloc(kAlignment, bytes)
                   : ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == nullptr || data == MAP_FAILED)
    throw RunError(cat("Out of memory: cannot get ", bytes, " bytes more."));
  return data;
}

void deallocate(void* data, int64_t bytes) {
  if (bytes < kMinMappedBytes) {
    std::free(data);
  } else {
    ::munmap(data, bytes);
  }
}

}  // namespace

struct Pool::Buffers : std::enable_shared_from_this<Buffers> {
  struct Buffer {
    Buffer(int64_t bytes, std::weak_ptr<Buffers> home)
        : data(allocate(bytes)), bytes(bytes), home(std::move(home)) {}
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() { deallocate(data, bytes); }

    void* data;
    int64_t bytes;
    std::weak_ptr<Buffers> home;  // Weak, so that one tensor that outlives the pool does not keep all of it.
    int64_t last_period = 0;      // In which it was taken. A period ends at each trim().
    int64_t used_bytes = 0;
  };

  explicit Buffers(bool poison) : poison(poison) {}

  // The buffer that was freed last is the likeliest to be in the cache.
  std::unique_ptr<Buffer> take(int64_t used_bytes) {
    const int64_t bytes = size_class(used_bytes);
    const std::scoped_lock lock(mutex);
    std::vector<std::unique_ptr<Buffer>>& stack = idle[bytes];
    if (stack.empty()) {
      stack.push_back(std::make_unique<Buffer>(bytes, weak_from_this()));
      ++system_allocations;
    }
    std::unique_ptr<Buffer> buffer = std::move(stack.back());
    stack.pop_back();
    buffer->last_period = period;
    buffer->used_bytes = used_bytes;
    live_bytes += used_bytes;
    peak_bytes = std::max(peak_bytes, live_bytes);
    return buffer;
  }

  // A storage's deleter.
  static void give_back(void* context) {
    std::unique_ptr<Buffer> buffer(static_cast<Buffer*>(context));
    const std::shared_ptr<Buffers> home = buffer->home.lock();
    if (!home) return;
    if (home->poison) std::memset(buffer->data, kPoison, buffer->bytes);
    const std::scoped_lock lock(home->mutex);
    home->live_bytes -= buffer->used_bytes;
    home->idle[buffer->bytes].push_back(std::move(buffer));
  }

  const bool poison;
  std::mutex mutex;
  std::unordered_map<int64_t, std::vector<std::unique_ptr<Buffer>>> idle;  // By size class.
  int64_t period = 0;
  int64_t system_allocations = 0;
  int64_t live_bytes = 0;
  int64_t peak_bytes = 0;
};

Pool::Pool(at::Device device, bool poison) : device_(device), buffers_(std::make_shared<Buffers>(poison)) {}

at::Tensor Pool::empty(at::IntArrayRef sizes, at::ScalarType type) const {
  at::detail::check_size_nonnegative(sizes);
  const auto bytes =
      static_cast<int64_t>(at::detail::computeStorageNbytesContiguous(sizes, at::elementSize(type)));
  const at::TensorOptions options = at::TensorOptions(type).device(device_);
  if (!device_.is_cpu() || bytes == 0) {
    at::Tensor tensor = at::empty(sizes, options);
    if (buffers_->poison && bytes > 0) tensor.view(-1).view(at::kByte).fill_(kPoison);
    return tensor;
  }
  Buffers::Buffer* buffer = buffers_->take(bytes).release();
  if (buffers_->poison) std::memset(buffer->data, kPoison, buffer->bytes);
  return at::for_blob(buffer->data, sizes)
      .context(buffer, &Buffers::give_back)
      .options(options)
      .make_tensor();
}

void Pool::trim() const {
  const std::scoped_lock lock(buffers_->mutex);
  const int64_t period = buffers_->period++;
  for (auto& [bytes, stack] : buffers_->idle) {
    std::erase_if(stack, [&](const auto& buffer) { return buffer->last_period < period; });
  }
}

int64_t Pool::system_allocations() const {
  const std::scoped_lock lock(buffers_->mutex);
  return buffers_->system_allocations;
}

int64_t Pool::live_bytes() const {
  const std::scoped_lock lock(buffers_->mutex);
  return buffers_->live_bytes;
}

int64_t Pool::peak_bytes() const {
  const std::scoped_lock lock(buffers_->mutex);
  return buffers_->peak_bytes;
}

}  // namespace fullbore
