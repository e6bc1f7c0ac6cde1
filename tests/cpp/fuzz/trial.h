// Draws the arguments of one call from a seed. An operator's recipe asks only for valid ones; in
// some trials each request has a small chance of being answered with a fault instead.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "buffer.h"
#include "tercet/runtime.h"

namespace tercet::fuzz {

using Shape = std::vector<int64_t>;

// The strides that an operator takes, from the fewest to the most.
enum class Layout : uint8_t {
  kDense,
  kPaddedRows,  // gaps only after the last dimension
  kRows,        // any, but for 1 in the last dimension
  kAny,
};

struct Spec {
  DType dtype;
  Shape shape;
  Layout layout = Layout::kRows;
};

class Trial {
 public:
  static constexpr int64_t kMaxSize = int64_t{1} << 30;

  // Outputs, scratch and the gaps in every tensor start full of `garbage`.
  Trial(uint64_t seed, char garbage);

  // Choices that are never spoiled.
  int64_t between(int64_t least, int64_t most);
  bool flip() { return one_in(2); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  DType floating() { return pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16}); }

  // Mostly tiny, and otherwise as large as a bound on the product of all sizes allows. The work
  // grows with its `power`.
  int64_t size(int64_t least, int64_t most = kMaxSize, int power = 1);

  // The same, but in a few trials all of these are near a model's, where the fast paths begin.
  int64_t size_like(int64_t usual, int64_t least, int64_t most = kMaxSize);

  // Settings.
  int64_t integer(int64_t least, int64_t most);
  double real(std::initializer_list<double> choices);
  template <class Enum>
  Enum one_up_to(Enum last) {
    return static_cast<Enum>(integer(0, static_cast<int>(last)));
  }

  // Tensors, which are absent unless `present`.
  TensorView input(const Spec& spec, bool present = true);
  TensorView output(const Spec& spec, bool present = true);
  TensorView updated(const Spec& spec, bool present = true);
  TensorView scratch(const Spec& spec, bool present = true);
  TensorView ints(const Shape& shape, const std::vector<int64_t>& values, bool present = true);

  // Up to a hundred values, which ints() repeats.
  std::vector<int64_t> values(int64_t least, int64_t most);
  std::vector<int64_t> offsets(int64_t documents, int64_t limit);

  Options options();
  Workspace workspace(size_t bytes);

  [[nodiscard]] bool spoiled() const { return spoiled_; }
  // Whether a call that takes these arguments has real memory to work on, and ends soon.
  [[nodiscard]] bool can_run() const { return can_run_; }
  // Whether no output overlaps itself, which would leave its values open.
  [[nodiscard]] bool defines_results() const { return defines_results_; }

  std::vector<Buffer>& buffers() { return buffers_; }
  [[nodiscard]] std::string describe() const;

 private:
  bool one_in(int64_t count) { return between(1, count) == 1; }
  bool spoil();
  int64_t wild_integer();
  uint32_t float_bits(DType dtype);
  std::string floats(DType dtype);

  void lay_out(TensorView& view, Layout layout, bool may_repeat);
  size_t spoil_view(TensorView& view, Role role);
  TensorView tensor(const Spec& spec, Role role, bool present, std::string_view pattern = {});

  std::mt19937_64 random_;
  char garbage_;
  int64_t fault_odds_;  // 0 for none
  bool special_floats_;
  double work_budget_, work_ = 1;
  bool like_a_model_ = false, spoiled_ = false, can_run_ = true, defines_results_ = true;
  std::vector<TensorView> views_;
  std::vector<Buffer> buffers_;
};

}  // namespace tercet::fuzz
