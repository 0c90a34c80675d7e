#pragma once

#include <mutex>

namespace fullbore {

// A value that several threads use, each while it holds the result of lock().
template <class Value>
class Guarded {
 public:
  struct Access {
    std::scoped_lock<std::mutex> lock;
    Value& value;

    Value& operator*() const { return value; }
    Value* operator->() const { return &value; }
  };

  Access lock() const { return {std::scoped_lock(mutex_), value_}; }

 private:
  mutable std::mutex mutex_;
  mutable Value value_{};
};

}  // namespace fullbore
