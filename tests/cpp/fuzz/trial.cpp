#include "trial.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <sstream>

namespace tercet::fuzz {
namespace {

constexpr double kMaxWork = 1 << 19;  // the product of the sizes of a call that is run
constexpr int64_t kTinySize = 4;
constexpr int64_t kMaxValues = 100;

constexpr int64_t kInt32Max = std::numeric_limits<int32_t>::max();
constexpr int64_t kInt64Max = std::numeric_limits<int64_t>::max();

// Where views without memory point. Nothing is mapped there.
void* const kNowhere = reinterpret_cast<void*>(4096);

}  // namespace

Trial::Trial(uint64_t seed, char garbage)
    : random_(seed),
      garbage_(garbage),
      fault_odds_(pick<int64_t>({0, 0, 40, 20, 10, 5})),
      special_floats_(one_in(4)),
      work_budget_(one_in(8) ? (one_in(8) ? 1 << 17 : 1 << 14) : 1 << 9) {
  // Sizes that only a plan can take. Together they may pass a limit.
  if (one_in(8)) {
    work_budget_ = 0x1p60;
    spoiled_ = true;
    can_run_ = false;
  } else if (one_in(10)) {
    work_budget_ = 1 << 7;
    like_a_model_ = true;
  }
}

// The standard's distributions differ between libraries.
int64_t Trial::between(int64_t least, int64_t most) {
  return most <= least ? least : least + static_cast<int64_t>(random_() % (most - least + 1));
}

bool Trial::spoil() {
  const bool now = fault_odds_ != 0 && one_in(fault_odds_);
  spoiled_ |= now;
  return now;
}

int64_t Trial::wild_integer() {
  return pick<int64_t>({-1, 0, 1, 200, kMaxSize, kMaxSize + 1, kInt32Max, kInt32Max + 1,
                        -kInt32Max - 1, (int64_t{1} << 32) + 1, int64_t{1} << 47, kInt64Max / 2,
                        kInt64Max, -kInt64Max - 1});
}

int64_t Trial::size(int64_t least, int64_t most, int power) {
  int64_t size = one_in(12) ? least : between(std::max<int64_t>(least, 1), kTinySize);
  if (one_in(can_run_ ? 3 : 2)) {  // often beside a power of two, where blocks end
    const auto room = static_cast<uint64_t>(std::pow(work_budget_ / work_, 1.0 / power));
    const int bits = std::min(static_cast<int>(std::bit_width(room)), 32);
    const int64_t block = int64_t{1} << between(0, bits - 1);
    size = flip() ? block + between(-1, 1) : between(block / 2, block);
  }
  size = std::clamp(size, least, most);
  if (spoil()) {
    size = pick<int64_t>({least - 1, -1, most, most + 1, 1 << 16, 1 << 20, kMaxSize, kInt32Max});
  }
  work_ *= std::pow(static_cast<double>(std::max<int64_t>(size, 1)), power);
  can_run_ &= work_ <= std::min(64 * work_budget_, kMaxWork);
  return size;
}

int64_t Trial::size_like(int64_t usual, int64_t least, int64_t most) {
  if (!like_a_model_) return size(least, most);
  return flip() ? usual : between(usual / 2, usual + 1);
}

int64_t Trial::integer(int64_t least, int64_t most) {
  return spoil() ? pick({least - 1, most + 1, wild_integer()}) : between(least, most);
}

double Trial::real(std::initializer_list<double> choices) {
  if (!spoil()) return pick(choices);
  using Limits = std::numeric_limits<double>;
  const double wild = pick({0.0, 1.0, 1e-45, 1e-300, 3e38, 1e39, Limits::max(), Limits::infinity(),
                            Limits::quiet_NaN()});
  return flip() ? wild : -wild;
}

// From 1/4 to 1 in size. Special ones are zero, subnormal, huge, infinite or NaN.
uint32_t Trial::float_bits(DType dtype) {
  const int width = 8 * element_bytes(dtype);
  const int exponent_width = dtype == DType::kFloat16 ? 5 : std::min(width / 2, 8);
  const int fraction_width = width - 1 - exponent_width;
  const uint32_t top = (1U << exponent_width) - 1;
  const auto word = static_cast<uint32_t>(random_());
  uint32_t exponent = top / 2 - 1 - (word >> 30 & 1);
  uint32_t fraction = word & ((1U << fraction_width) - 1);
  if (special_floats_ && one_in(16)) {
    exponent = pick({0U, top - 1, top});
    fraction = flip() ? fraction : 0;
  }
  return (word >> 31 << exponent_width | exponent) << fraction_width | fraction;
}

std::string Trial::floats(DType dtype) {
  std::string bytes;
  for (int64_t left = like_a_model_ ? 1009 : pick({1, 7, 37, 37, 101}); left > 0; --left) {
    const uint32_t bits = float_bits(dtype);
    bytes.append(reinterpret_cast<const char*>(&bits), element_bytes(dtype));
  }
  return bytes;
}

void Trial::lay_out(TensorView& view, Layout layout, bool may_repeat) {
  const bool plain = layout == Layout::kDense || flip();
  const bool shuffled = !plain && layout >= Layout::kRows;
  const int fixed = layout == Layout::kAny ? 0 : 1;
  std::array order{0, 1, 2, 3};  // dimensions counted from the last, the innermost first
  for (int i = fixed; shuffled && i < view.rank; ++i) {
    std::swap(order[i], order[between(i, view.rank - 1)]);
  }
  uint64_t stride = shuffled && fixed == 0 ? between(1, 2) : 1;  // wraps for absurd sizes
  for (int i = 0; i < view.rank; ++i) {
    const int dim = view.rank - 1 - order[i];
    view.strides[dim] = static_cast<int64_t>(stride);
    stride *= view.shape[dim];
    if (shuffled || (!plain && i == 0)) stride += pick({0, 1, 8});
    if (shuffled && i >= fixed && may_repeat && one_in(8)) view.strides[dim] = 0;
    if (view.shape[dim] == 1 && one_in(8)) view.strides[dim] = wild_integer();
  }
}

// Returns how many bytes the pointer is to be off by.
size_t Trial::spoil_view(TensorView& view, Role role) {
  const auto dim = between(0, view.rank - 1);
  switch (between(0, 9)) {
    case 0:
      view.rank = view.present() ? -1 : 1;
      break;
    case 1:
      view.rank = pick({view.rank - 1, view.rank + 1, 0, 5, 1000, -7});
      break;
    case 2:
      view.dtype = static_cast<DType>(one_in(4) ? 200 : between(0, 8));
      break;
    case 3:
      view.shape[dim] = flip() ? wild_integer() : view.shape[dim] ^ 1;
      break;
    case 4:
      view.strides[dim] = flip() ? wild_integer() : between(0, 3);
      defines_results_ &= role == Role::kInput;
      break;
    case 5:
      lay_out(view, Layout::kAny, role == Role::kInput);
      break;
    case 6:  // never the same for two tensors, so that no GPU is given host memory
      view.device = {static_cast<Device::Kind>(between(0, 2)),
                     1000 + static_cast<int>(views_.size())};
      break;
    case 7:
      view.data = nullptr;
      break;
    case 8:
      return between(1, 3);
    default:
      std::swap(view.shape[dim], view.shape[0]);
      defines_results_ &= role == Role::kInput;
  }
  return 0;
}

TensorView Trial::tensor(const Spec& spec, Role role, bool present, std::string_view pattern) {
  TensorView view{kNowhere, spec.dtype, {}, static_cast<int>(spec.shape.size())};
  std::ranges::copy(spec.shape, view.shape.begin());
  lay_out(view, spec.layout, role == Role::kInput && spec.dtype != DType::kInt32);
  size_t lead_bytes = role == Role::kScratch || flip() ? 0 : element_bytes(spec.dtype);
  if (spoil()) {
    if (present) lead_bytes += spoil_view(view, role);
  } else if (!present) {
    view = {};
  }
  if (view.present() && view.data) {
    if (can_run_ && fits_in_memory(view)) {
      Buffer& buffer = buffers_.emplace_back(view, role, lead_bytes, garbage_);
      if (!pattern.empty()) buffer.fill(pattern);
      view = buffer.view();
    } else {
      can_run_ = false;
    }
  }
  return views_.emplace_back(view);
}

TensorView Trial::input(const Spec& spec, bool present) {
  return tensor(spec, Role::kInput, present, floats(spec.dtype));
}

TensorView Trial::output(const Spec& spec, bool present) {
  return tensor(spec, Role::kOutput, present);
}

TensorView Trial::updated(const Spec& spec, bool present) {
  return tensor(spec, Role::kUpdated, present, floats(spec.dtype));
}

TensorView Trial::scratch(const Spec& spec, bool present) {
  return tensor(spec, Role::kScratch, present);
}

TensorView Trial::ints(const Shape& shape, const std::vector<int64_t>& values, bool present) {
  std::vector<int32_t> words(values.begin(), values.end());
  while (present && spoil()) {
    int32_t& word = words[between(0, flip() ? std::ssize(words) - 1 : 0)];
    word = static_cast<int32_t>(flip() ? wild_integer() : word + pick<int64_t>({-2, -1, 1, 2}));
  }
  return tensor({DType::kInt32, shape}, Role::kInput, present,
                {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int32_t)});
}

std::vector<int64_t> Trial::values(int64_t least, int64_t most) {
  std::vector<int64_t> values(between(1, flip() ? kTinySize : kMaxValues));
  for (int64_t& value : values) value = one_in(4) ? pick({least, most}) : between(least, most);
  return values;
}

std::vector<int64_t> Trial::offsets(int64_t documents, int64_t limit) {
  std::vector<int64_t> offsets{0};
  const int64_t longest =
      std::max<int64_t>(limit / std::max<int64_t>(documents, 1), 1) * between(1, 4);
  while (can_run_ && std::ssize(offsets) <= documents) {
    const int64_t length = one_in(4) ? pick({int64_t{0}, longest}) : between(0, longest);
    offsets.push_back(std::min(offsets.back() + length, limit));
  }
  return offsets;
}

Options Trial::options() {
  return {
      .backend = spoil() ? static_cast<Backend>(pick({1, 2, 4, 255}))
                         : pick({Backend::kAuto, Backend::kCpu}),
      .deterministic = flip(),
      .check_values = flip(),
      .threads = spoil() ? pick({-1, 0, 1 << 16, 1 << 30}) : pick({1, 1, 1, 1, 2, 3}),
  };
}

Workspace Trial::workspace(size_t bytes) {
  const bool cut = bytes > 0 && spoil();
  if (cut && flip()) return {nullptr, bytes};
  if (cut) bytes = pick({bytes - 1, bytes / 2, size_t{0}});
  const auto view =
      TensorView::contiguous(nullptr, DType::kFloat8E4M3, {static_cast<int64_t>(bytes)});
  can_run_ &= fits_in_memory(view);
  if (!can_run_) return {};
  return {buffers_.emplace_back(view, Role::kScratch, between(0, 63), garbage_).view().data, bytes};
}

std::string Trial::describe() const {
  std::ostringstream text;
  for (const TensorView& view : views_) {
    if (view.present()) {
      text << "dtype " << static_cast<int>(view.dtype) << " at " << view.data << ", size:stride";
    }
    for (int dim = 0; dim < std::min(view.rank, TensorView::kMaxRank); ++dim) {
      text << ' ' << view.shape[dim] << ':' << view.strides[dim];
    }
    text << (view.present() ? "\n" : "absent\n");
  }
  return text.str();
}

}  // namespace tercet::fuzz
