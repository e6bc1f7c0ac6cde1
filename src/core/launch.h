#pragma once

#include <cstddef>
#include <cstdint>

#include "core/rows.h"
#include "tercet/runtime.h"

namespace tercet {

// What a backend gets beside its parameters. Each backend function runs twice, first to size the
// workspace and then to compute, so its buffers are written down once:
//
//   float* sums = launch.take<float>(count);
//   if (launch.planning()) return;
class Launch {
 public:
  static constexpr size_t kAlignmentBytes = 256;

  Launch(const Options& options, int multiprocessors)
      : options_(options), multiprocessors_(multiprocessors) {}

  template <class T>
  T* take(int64_t count) {
    const size_t offset = used_bytes_;
    used_bytes_ += round_up(static_cast<size_t>(count) * sizeof(T), kAlignmentBytes);
    return base_ ? reinterpret_cast<T*>(base_ + offset) : nullptr;
  }

  [[nodiscard]] bool planning() const { return planning_; }
  [[nodiscard]] bool deterministic() const { return options_.deterministic; }
  [[nodiscard]] int threads() const { return options_.threads; }
  [[nodiscard]] void* stream() const { return options_.stream; }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }

  [[nodiscard]] size_t workspace_bytes() const {
    return used_bytes_ == 0 ? 0 : used_bytes_ + kAlignmentBytes;
  }

  // Ends the planning pass.
  void begin(Workspace workspace) {
    const auto address = reinterpret_cast<uintptr_t>(workspace.data);
    base_ = static_cast<std::byte*>(workspace.data) + (-address % kAlignmentBytes);
    used_bytes_ = 0;
    planning_ = false;
  }

 private:
  Options options_;
  int multiprocessors_;
  bool planning_ = true;
  std::byte* base_ = nullptr;
  size_t used_bytes_ = 0;
};

}  // namespace tercet
