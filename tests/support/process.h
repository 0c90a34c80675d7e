#pragma once

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

namespace fullbore::testing {

// Runs a function in a forked process, which ends with this object at the latest. OpenMP's threads do not
// survive a fork, so the function must keep clear of ATen's operators on large tensors.
class ChildProcess {
 public:
  explicit ChildProcess(const std::function<void()>& body) {
    std::fflush(nullptr);
    id_ = ::fork();
    if (id_ < 0) throw std::runtime_error("Cannot fork");
    if (id_ > 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    std::fflush(nullptr);
    ::_exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() {
    if (id_ == 0) return;
    signal(SIGKILL);
    succeeded();
  }

  pid_t id() const { return id_; }
  void signal(int number) const {
    if (id_ > 0) ::kill(id_, number);
  }

  // Waits for the end. True if the function returned and met its expectations.
  bool succeeded() {
    int status = -1;
    if (id_ > 0) ::waitpid(std::exchange(id_, 0), &status, 0);
    return status == 0;
  }

 private:
  pid_t id_;
};

// A figure of /proc/self/status that is given in kB, such as VmRSS or RssShmem.
inline int64_t status_bytes(const std::string& name) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(name + ":")) return std::stoll(line.substr(name.size() + 1)) * 1024;
  }
  throw std::runtime_error("/proc/self/status has no " + name);
}

}  // namespace fullbore::testing
