// The memory behind a view, which can tell afterwards what a call did to it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "tercet/tensor.h"

namespace tercet::fuzz {

// What a call that succeeds may do to a tensor's elements.
enum class Role : uint8_t { kInput, kOutput, kUpdated, kScratch };

int element_bytes(DType dtype);

// Whether a view's elements are few enough, and lie close enough together, to be given memory.
bool fits_in_memory(const TensorView& view);

class Buffer {
 public:
  // Makes memory full of `garbage` for a view that fits, and starts the view this far into it.
  Buffer(const TensorView& view, Role role, size_t lead_bytes, char garbage);

  [[nodiscard]] const TensorView& view() const { return view_; }

  // Repeats these bytes over the elements, in row-major order.
  void fill(std::string_view pattern);

  // The bytes of the results. The call's lawful writes are undone, so that others stand out.
  std::string take_results();
  [[nodiscard]] bool unchanged() const;

 private:
  struct Free {
    void operator()(char* memory) const;
  };

  // Calls `visit(offset, bytes)` for each run of elements that lie side by side.
  void for_each_run(const std::function<void(size_t, size_t)>& visit) const;

  TensorView view_;
  Role role_;
  size_t lead_bytes_;
  std::string before_;
  std::unique_ptr<char, Free> memory_;
};

}  // namespace tercet::fuzz
