#include "cpu/key_gradient.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <thread>

#include "cpu/products.h"
#include "cpu/tasks.h"

namespace tercet::cpu {
namespace {

// What the copies beyond the first may take: 32 MiB, or 512 MiB if there is no other way.
constexpr int64_t kSpareFloats = int64_t{1} << 23;
constexpr int64_t kDeterministicSpareFloats = int64_t{1} << 27;

// With this many batch rows for each thread, whole rows balance well enough.
constexpr int kRowsPerThread = 4;

}  // namespace

constexpr std::array<int, kChunkKeys> KeyGradient::kInOrder = [] {
  std::array<int, kChunkKeys> slots{};
  std::iota(slots.begin(), slots.end(), 0);
  return slots;
}();

Partition::Partition(const Launch& launch, Tokens queries, int64_t key_floats)
    : batch(queries.batch) {
  const int threads = launch.threads();
  parts = batch / kRowsPerThread >= threads ? 1 : threads / std::gcd(threads, batch);
  parts = std::clamp(queries.length, 1, parts);
  const int64_t spare = launch.deterministic() ? kDeterministicSpareFloats : kSpareFloats;
  const int64_t affordable = 1 + spare / std::max<int64_t>(batch * key_floats, 1);
  if (launch.deterministic()) parts = static_cast<int>(std::min<int64_t>(parts, affordable));
  copies = parts <= affordable ? parts : 1;
}

KeyGradient::KeyGradient(Launch& launch, const Partition& partition, int keys, const Operand& d_k)
    : partition_(partition),
      keys_(keys),
      d_k_(d_k),
      stride_(round_up(d_k.widths.total(), kLineFloats)) {
  const int64_t copies = int64_t{partition.batch} * partition.copies;
  sums_ = launch.take<float>(copies * keys * stride_);
  const int64_t locks = partition.parts == partition.copies ? 0 : copies * keys;
  locks_ = launch.take<int>(locks);
  if (launch.planning()) return;
  std::fill_n(locks_, locks, 0);
  parallel_for(launch.threads(), copies * keys,
               [&](int64_t row) { std::fill_n(sums_ + row * stride_, stride_, 0.0F); });
}

int64_t KeyGradient::copy_of(Part part) const {
  return int64_t{part.batch} * partition_.copies + part.first % partition_.copies;
}

Panel KeyGradient::copy(int64_t index) const {
  return {sums_ + index * keys_ * stride_, keys_, d_k_.widths.total(), stride_};
}

void KeyGradient::add(Part part, const KeyChunk& chunk, Panel a, Panel b, Panel spare) const {
  add(part, chunk, spare, [&](Panel sums, const int* rows) { scatter_product(a, b, sums, rows); });
}

void KeyGradient::add_under_locks(Part part, const KeyChunk& chunk, Panel terms) const {
  const int64_t index = copy_of(part);
  const Panel sums = copy(index);
  for (int i = 0; i < chunk.size(); ++i) {
    const std::atomic_ref<int> lock(locks_[index * keys_ + chunk.keys[i]]);
    while (lock.exchange(1, std::memory_order_acquire)) std::this_thread::yield();
    sums.row(chunk.keys[i]) += terms.row(i);
    lock.store(0, std::memory_order_release);
  }
}

void KeyGradient::store(const Launch& launch) const {
  const Tokens keys{partition_.batch, keys_};
  parallel_for(launch.threads(), keys.count(), [&](int64_t index) {
    const Token key = keys[static_cast<int>(index)];
    const int64_t first = int64_t{key.batch} * partition_.copies;
    const Panel total = copy(first).slice(key.row, 1);
    for (int i = 1; i < partition_.copies; ++i) total.row(0) += copy(first + i).row(key.row);
    d_k_.store(key, total);
  });
}

}  // namespace tercet::cpu
