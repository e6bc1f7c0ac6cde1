#include "buffer.h"

#include <algorithm>
#include <cstring>
#include <new>

namespace tercet::fuzz {
namespace {

constexpr double kMaxBytes = 32 << 20;

// Sums may round differently at another alignment, and two runs must give the same bits.
constexpr std::align_val_t kAlignment{64};

// AddressSanitizer's own margins also catch reads, so none may stand in their way.
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMarginBytes = 0;
#else
constexpr size_t kMarginBytes = 256;
#endif

// In doubles, which no size or stride overflows.
struct Extent {
  double elements = 1, span = 1;
};

Extent extent_of(const TensorView& view) {
  Extent extent;
  for (int dim = 0; dim < view.rank; ++dim) {
    const auto size = static_cast<double>(view.shape[dim]);
    extent.elements *= size;
    extent.span += (size - 1) * static_cast<double>(view.strides[dim]);
  }
  return extent.elements == 0 ? Extent{0, 0} : extent;
}

}  // namespace

int element_bytes(DType dtype) {
  if (dtype == DType::kFloat8E4M3) return 1;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 4;
}

bool fits_in_memory(const TensorView& view) {
  if (view.rank > TensorView::kMaxRank) return false;
  const Extent extent = extent_of(view);
  for (int dim = 0; dim < view.rank; ++dim) {
    const bool steps_back = extent.elements != 0 && view.shape[dim] > 1 && view.strides[dim] < 0;
    if (view.shape[dim] < 0 || steps_back) return false;
  }
  return std::max(extent.elements, extent.span) * element_bytes(view.dtype) <= kMaxBytes;
}

Buffer::Buffer(const TensorView& view, Role role, size_t lead_bytes, char garbage)
    : view_(view), role_(role), lead_bytes_(kMarginBytes + lead_bytes) {
  const auto span_bytes = static_cast<size_t>(extent_of(view).span) * element_bytes(view.dtype);
  before_.assign(lead_bytes_ + span_bytes + kMarginBytes, garbage);
  memory_.reset(static_cast<char*>(operator new(before_.size(), kAlignment)));
  before_.copy(memory_.get(), before_.size());
  view_.data = memory_.get() + lead_bytes_;
}

void Buffer::Free::operator()(char* memory) const { operator delete(memory, kAlignment); }

void Buffer::for_each_run(const std::function<void(size_t, size_t)>& visit) const {
  const auto elements = static_cast<int64_t>(extent_of(view_).elements);
  if (elements == 0) return;
  const int bytes = element_bytes(view_.dtype), last = view_.rank - 1;
  int64_t run = 1;
  for (int dim = last; dim >= 0 && view_.strides[dim] == run; --dim) run *= view_.shape[dim];
  const int64_t *shape = view_.shape.data(), *strides = view_.strides.data();
  for (int64_t first = 0; first < elements; first += run) {
    int64_t offset = 0, rest = first;
    for (int dim = last; dim >= 0; rest /= shape[dim--]) offset += rest % shape[dim] * strides[dim];
    visit(lead_bytes_ + offset * bytes, run * bytes);
  }
}

void Buffer::fill(std::string_view pattern) {
  size_t next = 0;
  for_each_run([&](size_t offset, size_t bytes) {
    for (size_t done = 0; done < bytes; next %= pattern.size()) {
      const size_t copied = pattern.copy(before_.data() + offset + done, bytes - done, next);
      done += copied;
      next += copied;
    }
  });
  before_.copy(memory_.get(), before_.size());
}

std::string Buffer::take_results() {
  std::string results;
  if (role_ == Role::kInput) return results;
  for_each_run([&](size_t offset, size_t bytes) {
    if (role_ != Role::kScratch) results.append(memory_.get() + offset, bytes);
    before_.copy(memory_.get() + offset, bytes, offset);
  });
  return results;
}

bool Buffer::unchanged() const {
  return std::memcmp(memory_.get(), before_.data(), before_.size()) == 0;
}

}  // namespace tercet::fuzz
