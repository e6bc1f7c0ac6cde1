// Turns a caller's views into kernel parameters, or into an error that says what was wrong.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/documents.h"
#include "core/selection.h"
#include "tercet/runtime.h"
#include "tercet/sparse_attention.h"

namespace tercet {

class Checker {
 public:
  using Shape = std::initializer_list<int64_t>;

  static constexpr int64_t kMaxWidth = 1 << 16;  // of a head

  // For operators without queries.
  Checker(const char* op, Device device, const Options& options);

  // Takes the device, the floating type and the layout from q, [T, H, D] or [B, T, H, D].
  enum class Fp8 : bool { kRefused, kAccepted };
  Checker(const char* op, const TensorView& q, const Options& options, Fp8 fp8 = Fp8::kRefused)
      : Checker(op, "q", q, options, kMaxWidth, fp8) {}

  // The same from a tensor of another name.
  Checker(const char* op, std::string_view name, const TensorView& view, const Options& options,
          int64_t max_width = kMaxWidth, Fp8 fp8 = Fp8::kRefused);

  [[nodiscard]] const char* op() const { return op_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Tokens queries() const { return queries_; }

  // Throws "<op>: <name> must <need>, got <actual>".
  [[noreturn]] void fail(std::string_view name, std::string_view need,
                         std::string_view actual) const;

  [[nodiscard]] int in_range(std::string_view name, int64_t value, int64_t low, int64_t high) const;
  [[nodiscard]] float finite(std::string_view name, double value) const;

  // A size that `view` defines, counted from its last dimension: 1 is the last.
  [[nodiscard]] int extent(std::string_view name, const TensorView& view, int from_end,
                           int64_t least = 0) const;

  // Holds the queries' heads [..., H, D] to the number and width that kernels can count.
  void limit_heads(std::string_view name, const TensorView& view,
                   int64_t max_width = kMaxWidth) const;

  // Tensors that this call would ignore, which must therefore be absent or empty.
  void unused(std::string_view name, std::initializer_list<TensorView> views,
              std::string_view reason) const;

  // Whether the optional input of this name is given. If not, its gradient is unused.
  [[nodiscard]] bool has_gradient(std::string_view name, const TensorView& input,
                                  const TensorView& gradient) const;

  // A tensor of exactly this type and shape.
  void tensor(std::string_view name, const TensorView& view, DType dtype, Shape shape) const;

  // The same, but its last dimension may have any stride too.
  void strided(std::string_view name, const TensorView& view, DType dtype, Shape shape) const;

  // As tensor(), with B before the shape if the call is batched.
  [[nodiscard]] Rows rows(std::string_view name, const TensorView& view, DType dtype,
                          Shape shape) const;
  [[nodiscard]] Rows optional_rows(std::string_view name, const TensorView& view, DType dtype,
                                   Shape shape) const;

  // Queries ([T, H]) or keys ([N]) whose RoPE channels follow the latent ones or stand apart.
  struct SplitLayout {
    Widths widths;
    bool separate_rope;
  };
  [[nodiscard]] SplitLayout split_layout(const TensorView& q, const TensorView& q_rope,
                                         int value_dim) const;
  [[nodiscard]] SplitRows split_rows(std::string_view name, const TensorView& view,
                                     std::string_view rope_name, const TensorView& rope,
                                     SplitLayout layout, Shape tokens) const;

  [[nodiscard]] Selection selection(const std::string& prefix, const KeyRanges& ranges,
                                    const TensorView& indices, int keys);
  [[nodiscard]] KeySetParams key_set(const std::string& prefix, const KeySet& keys,
                                     SplitLayout layout);

  // Asks check_values() to see that these rise from 0 or more to at most `limit`.
  void offsets(const char* name, const TensorView& view, int64_t limit);

  // The batch rows, or the documents that int32 offsets cut a single row into.
  [[nodiscard]] Documents documents(const char* name, const TensorView& view);

  // Asks check_values() to finish with a check of the operator's own, which may call read().
  void also_check(std::function<void(const Checker&)> check);

  // A row-major copy on the host of int32 rows that are `width` wide.
  [[nodiscard]] std::vector<int32_t> read(const Rows& rows, Tokens tokens, int width) const;

  // Reads the masks, lists and offsets that were passed above. On a GPU this synchronises.
  void check_values() const;

 private:
  struct NamedSelection {
    std::string prefix;
    Selection selection;
  };
  struct NamedOffsets {
    const char* name;
    TensorView view;
    int64_t limit;
  };

  void expect(std::string_view name, const TensorView& view, DType dtype, const TensorView& wanted,
              bool unit_stride = true) const;
  [[nodiscard]] Rows rows(std::string_view name, const TensorView& view, DType dtype, Shape tokens,
                          Shape rest) const;
  [[nodiscard]] Rows bound(const std::string& name, const TensorView& view) const;
  void check_values(const NamedSelection& named) const;
  void check_values(const NamedOffsets& named) const;

  const char* op_;
  Device device_;
  Options options_;
  DType dtype_ = DType::kFloat32;
  bool batched_ = false;
  Tokens queries_;
  std::vector<NamedSelection> selections_;
  std::vector<NamedOffsets> offsets_;
  std::vector<std::function<void(const Checker&)>> own_checks_;
};

std::string describe(DType dtype);

}  // namespace tercet
