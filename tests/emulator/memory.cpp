// Shared memory, and asynchronous copies to and from it.
//
// __shared__ means thread_local here, which gathers all static shared memory, and nothing else that
// is in use, into this library's thread-local segment.
#include <link.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "emulator/state.h"

namespace emulator {
namespace {

// An address is 1 + the block's rank (0 for one's own) above an offset from one of these.
constexpr int kRankShift = 24;
constexpr uint32_t kDynamicBase = 1024;
constexpr uint32_t kStaticBase = 1 << 18;

constexpr int kMaxClusterBlocks = 16;
constexpr uint16_t kPoison = 0x7fff;

alignas(1024) std::byte dynamic_memory[kMaxClusterBlocks][kMaxSharedBytes];
alignas(1024) std::byte fenced_memory[kMaxClusterBlocks][kMaxSharedBytes];  // as at the last fence
std::span<std::byte> static_memory;

// Static shared memory has no such copy, and so needs no fence here.
std::byte* fenced_copy(const void* place) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(place) - reinterpret_cast<uintptr_t>(dynamic_memory);
  return offset < sizeof fenced_memory ? reinterpret_cast<std::byte*>(fenced_memory) + offset
                                       : nullptr;
}

std::span<std::byte> thread_local_segment() {
  static thread_local std::byte member;
  std::span<std::byte> segment(&member, 1);
  const auto widen = [](dl_phdr_info* module, size_t /*size*/, void* data) {
    auto& inner = *static_cast<std::span<std::byte>*>(data);
    auto* start = static_cast<std::byte*>(module->dlpi_tls_data);
    for (const auto& header : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      if (header.p_type != PT_TLS || !start) continue;
      if (inner.data() < start || inner.data() >= start + header.p_memsz) continue;
      inner = {start, header.p_memsz / 2 * 2};
      return 1;
    }
    return 0;
  };
  dl_iterate_phdr(widen, &segment);
  return segment;
}

void check_bulk(const void* global, int bytes) {
  if (reinterpret_cast<uintptr_t>(global) % 16 != 0 || bytes % 16 != 0 || bytes <= 0) {
    fail("a bulk copy needs whole, aligned units of 16 bytes");
  }
}

}  // namespace

void poison(void* memory, size_t bytes) {
  std::fill_n(static_cast<uint16_t*>(memory), bytes / 2, kPoison);
}

void prepare_shared_memory() {
  static_memory = thread_local_segment();
  poison(static_memory.data(), static_memory.size());
  for (Block& block : cluster.blocks) {
    block.shared = dynamic_memory[block.rank];
    poison(block.shared, cluster.shared_bytes);
    poison(fenced_memory[block.rank], cluster.shared_bytes);
  }
}

void fence_async_proxy() { self->warp->block->fence_requested = true; }

void complete_fence(Block& block) {
  if (!block.fence_requested) return;
  block.fence_requested = false;
  std::memcpy(fenced_memory[block.rank], block.shared, cluster.shared_bytes);
}

void read_through_async_proxy(void* to, const void* from, size_t bytes) {
  complete_fence(*self->warp->block);
  std::memcpy(to, from, bytes);
  const std::byte* fenced = fenced_copy(from);
  if (fenced && poison_differences(to, fenced, bytes)) {
    note("reads what was written after the last fence_proxy_async", from);
  }
}

bool poison_differences(void* memory, const void* other, size_t bytes) {
  if (std::memcmp(memory, other, bytes) == 0) return false;
  auto* words = static_cast<uint16_t*>(memory);
  for (size_t i = 0; i < bytes / 2; ++i) {
    if (words[i] != static_cast<const uint16_t*>(other)[i]) words[i] = kPoison;
  }
  return true;
}

bool static_shared_is_untouched() {
  const std::span words(reinterpret_cast<uint16_t*>(static_memory.data()),
                        static_memory.size() / 2);
  return std::ranges::count(words, kPoison) == std::ssize(words);
}

void* dynamic_shared(size_t bytes) {
  if (bytes > cluster.shared_bytes) fail("uses more dynamic shared memory than its launch gave");
  return self->warp->block->shared;
}

uint32_t shared_address(const void* pointer) {
  const auto offset_from = [pointer](const std::byte* base) {
    return reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(base);
  };
  const uintptr_t in_dynamic = offset_from(self->warp->block->shared);
  if (in_dynamic <= kMaxSharedBytes) return kDynamicBase + in_dynamic;
  const uintptr_t in_static = offset_from(static_memory.data());
  if (in_static > static_memory.size()) fail("takes the shared address of other memory");
  return kStaticBase + in_static;
}

uint32_t address_in_cluster(uint32_t address, int rank) {
  if (rank < 0 || rank >= cluster_size()) fail("names a block outside its cluster");
  return address % (1 << kRankShift) | (rank + 1) << kRankShift;
}

void* shared_pointer(uint32_t address, size_t bytes, size_t alignment) {
  if ((address & (alignment - 1)) != 0) fail("gives a misaligned shared address");
  const uint32_t rank = address >> kRankShift, offset = address % (1 << kRankShift);
  if (rank <= cluster.blocks.size() && offset >= kDynamicBase &&
      offset - kDynamicBase + bytes <= cluster.shared_bytes) {
    const Block& block = rank == 0 ? *self->warp->block : cluster.blocks[rank - 1];
    if (block.live_warps == 0) fail("accesses the shared memory of a block that has exited");
    return block.shared + (offset - kDynamicBase);
  }
  if (address < kStaticBase || address - kStaticBase + bytes > static_memory.size()) {
    fail("accesses shared memory out of bounds, at " + std::to_string(address));
  }
  return &static_memory[address - kStaticBase];
}

void Copy::finish() const { std::memcpy(to, data.data(), bytes); }

void copy_async(uint32_t to, const void* from, int bytes, int read_bytes) {
  if (read_bytes < 0 || read_bytes > bytes) fail("gives cp.async an impossible source size");
  Copy copy{shared_pointer(to, bytes, bytes), static_cast<size_t>(bytes), {}};
  if (read_bytes > 0) {
    if (reinterpret_cast<uintptr_t>(from) % bytes != 0) fail("gives cp.async a misaligned source");
    std::memcpy(copy.data.data(), from, read_bytes);
  }
  poison(copy.to, bytes);
  self->copies.start(copy);
}

void copy_commit() { self->copies.commit(); }
void copy_wait(int pending_groups) { self->copies.finish_groups(pending_groups); }

void copy_arrive(void* barrier) {
  defer([barrier, copies = &self->copies, count = self->copies.started()] {
    copies->finish_until(count);
    mbarrier_arrive(barrier);
  });
}

void bulk_load(uint32_t to, const void* from, int bytes, void* barrier) {
  check_bulk(from, bytes);
  void* place = shared_pointer(to, bytes, 16);
  const auto* first = static_cast<const std::byte*>(from);
  defer([place, barrier, data = std::vector(first, first + bytes)] {
    std::memcpy(place, data.data(), data.size());
    if (std::byte* fenced = fenced_copy(place)) std::ranges::copy(data, fenced);
    mbarrier_complete_bytes(barrier, static_cast<int>(data.size()));
  });
  poison(place, bytes);
}

void BulkStore::finish() const {
  std::ranges::copy(at_start, to);
  if (poison_differences(to, from, at_start.size())) {
    note("waits for a bulk store whose source is not what it was at the fence", from);
  }
}

void bulk_store(void* to, uint32_t from, int bytes) {
  check_bulk(to, bytes);
  BulkStore store{static_cast<std::byte*>(to), shared_pointer(from, bytes, 16),
                  std::vector<std::byte>(bytes)};
  read_through_async_proxy(store.at_start.data(), store.from, bytes);
  self->stores.start(std::move(store));
}

void bulk_commit() { self->stores.commit(); }
void bulk_wait(int pending_groups) { self->stores.finish_groups(pending_groups); }

}  // namespace emulator

// What -fsanitize=alignment calls. Its own library would end the process instead of the launch.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" void __ubsan_handle_type_mismatch_v1(void* /*site*/, void* /*pointer*/) {
  emulator::fail("accesses memory through a misaligned pointer");
}
