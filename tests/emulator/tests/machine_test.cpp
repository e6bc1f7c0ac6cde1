// The emulator finds the mistakes that its guide lists. The library's kernels test the rest of it.
#include <gtest/gtest.h>

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/panel.cuh"

namespace tercet::gpu {
namespace {

using testing::IsSubstring;

struct Shared {
  Panel a, b;
  alignas(16) float values[64];
  Barrier full;
};

Shared& shared() { return shared_storage<Shared>(); }

// Returns the error, if there is one.
std::string run(int threads, const std::function<void()>& kernel, unsigned cluster_blocks = 1) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {cluster_blocks, 1, 1};
  const cudaLaunchConfig_t config{cluster_blocks, threads, sizeof(Shared), nullptr, &cluster, 1};
  try {
    return emulator::launch(config, nullptr, kernel) == cudaSuccess ? "" : "invalid";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

alignas(16) constexpr float kSource[4] = {1, 2, 3, 4};

TEST(Emulator, SharedMemoryStartsAsNaNInEveryLaunch) {
  float seen = 0, seen_static = 0;
  const auto kernel = [&] {
    __shared__ float value;
    seen = std::exchange(shared().values[0], 1);
    seen_static = std::exchange(value, 1);
  };
  EXPECT_EQ(run(1, kernel) + run(1, kernel), "");
  EXPECT_TRUE(isnan(seen) && isnan(seen_static));
}

TEST(Emulator, AMissingBarrierShows) {
  for (const bool syncs : {false, true}) {
    float seen = 0;
    run(64, [&] {
      shared().values[thread_index()] = 1;
      if (syncs) __syncthreads();
      seen += shared().values[63 - thread_index()];
    });
    EXPECT_EQ(seen == 64, syncs);
  }
}

TEST(Emulator, CopiesLandAtTheirWait) {
  const auto check = [](auto start, auto wait) {
    float before = 0, after = 0;
    run(1, [&] {
      shared().full.init(1);
      shared().values[3] = 0;
      start(shared_address(shared().values));
      before = shared().values[3];
      wait();
      after = shared().values[3];
    });
    EXPECT_TRUE(isnan(before));
    EXPECT_EQ(after, 4);
  };
  check(
      [](uint32_t to) {
        cp_async(to, kSource, 16);
        cp_async_commit();
        cp_async_wait<1>();
      },
      cp_async_wait<0>);
  const auto wait_for_barrier = [] { shared().full.wait(0); };
  check(
      [](uint32_t to) {
        cp_async(to, kSource, 16);
        shared().full.arrive_after_copies();
      },
      wait_for_barrier);
  check(
      [](uint32_t to) {
        emulator::mbarrier_expect_bytes(&shared().full, 16);
        shared().full.arrive();
        emulator::bulk_load(to, kSource, 16, &shared().full);
      },
      wait_for_barrier);
}

enum class Mistake : uint8_t { kNone, kNoFence, kEarlyWrite, kEarlyRead };

TEST(Emulator, BulkStoresNeedAFenceAndASourceThatStays) {
  for (const Mistake mistake : {Mistake::kNone, Mistake::kNoFence, Mistake::kEarlyWrite}) {
    alignas(16) float stored[4] = {};
    run(1, [&] {
      shared().values[0] = 5;
      if (mistake != Mistake::kNoFence) fence_proxy_async();
      emulator::bulk_store(stored, shared_address(shared().values), 16);
      emulator::bulk_commit();
      if (mistake == Mistake::kEarlyWrite) shared().values[0] = 6;
      emulator::bulk_wait(0);
    });
    EXPECT_EQ(stored[0] == 5, mistake == Mistake::kNone);
  }
}

// An element of the product of two panels of ones.
float product_of_ones(Mistake mistake) {
  float result = 0;
  run(kWarpgroupThreads, [&] {
    const auto fill = [](Panel& panel, float value) {
      std::fill_n(reinterpret_cast<bf16*>(&panel) + 32 * thread_index(), 32, bf16{value});
    };
    fill(shared().a, 1);
    fill(shared().b, 1);
    if (mistake != Mistake::kNoFence) fence_proxy_async();
    __syncthreads();
    Accumulator<64> d = {};
    begin(d);
    multiply<bf16>(d, across(shared().a), down(shared().b));
    const float early = d[0];
    if (mistake == Mistake::kEarlyWrite) fill(shared().b, 2);
    finish(d);
    if (thread_index() == 0) result = mistake == Mistake::kEarlyRead ? early : d[0];
  });
  return result;
}

TEST(Emulator, ProductsShowTheirHazards) {
  EXPECT_EQ(product_of_ones(Mistake::kNone), 64);
  EXPECT_EQ(product_of_ones(Mistake::kEarlyRead), 0);
  EXPECT_TRUE(isnan(product_of_ones(Mistake::kNoFence)));
  EXPECT_TRUE(isnan(product_of_ones(Mistake::kEarlyWrite)));
}

TEST(Emulator, ADeadlockNamesEveryWait) {
  const std::string error = run(64, [] {
    if (thread_index() == 0) shared().full.init(1);
    __syncthreads();
    if (warp_index() == 0) shared().full.wait(0);
    pair_sync(3);
  });
  EXPECT_PRED_FORMAT2(IsSubstring, "block 0 warp 0: in the mbarrier", error);
  EXPECT_PRED_FORMAT2(IsSubstring, "block 0 warp 1: in bar.sync 3", error);
}

TEST(Emulator, BadAccessesAndLaunchesAreErrors) {
  const std::pair<const char*, std::function<void()>> cases[] = {
      {"misaligned pointer", [] { __stcs(reinterpret_cast<float4*>(shared().values + 1), {}); }},
      {"misaligned source", [] { cp_async(shared_address(&shared()), kSource + 1, 4); }},
      {"shared memory out of bounds", [] { ldmatrix(shared_address(&shared() + 1)); }},
      {"memory out of bounds", [] { __stcs(reinterpret_cast<int*>(8192 * blockDim.y), 0); }},
      {"uninitialised mbarrier", [] { shared().full.arrive(); }},
      {"setmaxnreg", setmaxnreg<160, 128>},
  };
  for (const auto& [message, kernel] : cases) {
    EXPECT_PRED_FORMAT2(IsSubstring, message, run(32, kernel));
  }
  EXPECT_EQ(run(1025, [] {}), "invalid");
}

TEST(Emulator, ShufflesKeepToTheirGroupsOfLanes) {
  run(32, [] {
    const int lane = lane_index();
    EXPECT_EQ(__shfl_sync(kAllLanes, lane, 9, 8), lane / 8 * 8 + 1);
    EXPECT_EQ(__shfl_up_sync(kAllLanes, lane, 2, 8), lane % 8 < 2 ? lane : lane - 2);
    EXPECT_EQ(__shfl_down_sync(kAllLanes, lane, 2, 8), lane % 8 > 5 ? lane : lane + 2);
    EXPECT_EQ(__reduce_add_sync(0xffffU << (lane & 16), lane), lane < 16 ? 120 : 376);
    if (lane >= 3) return;
    EXPECT_EQ(__ballot_sync(kAllLanes, 1), 7U);
  });
}

TEST(Emulator, BlocksOfAClusterReadEachOtherUntilOneExits) {
  const auto sync_cluster = [] {
    emulator::cluster_arrive();
    emulator::cluster_wait();
  };
  float seen[4] = {};
  const auto read_next = [&] {
    shared().values[0] = block_index();
    sync_cluster();
    const uint32_t next = emulator::address_in_cluster(shared_address(shared().values),
                                                       (emulator::cluster_rank() + 1) % 4);
    seen[block_index()] = *static_cast<float*>(emulator::shared_pointer(next, 4, 4));
  };
  EXPECT_PRED_FORMAT2(IsSubstring, "has exited", run(32, read_next, 4));
  const auto read_and_stay = [&] {
    read_next();
    sync_cluster();
  };
  EXPECT_EQ(run(32, read_and_stay, 4), "");
  EXPECT_EQ(std::to_array(seen), (std::array<float, 4>{1, 2, 3, 0}));
}

TEST(Emulator, BlockWideSumsFollowCub) {
  run(64, [] {
    using Reduce = cub::BlockReduce<float, 64>;
    using Scan = cub::BlockScan<int, 64, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Reduce::TempStorage for_sum;
    __shared__ Scan::TempStorage for_scan;
    EXPECT_EQ(Reduce(for_sum).Sum(1) == 64, thread_index() == 0);
    int before = 0, total = 0;
    Scan(for_scan).ExclusiveSum(2, before, total);
    EXPECT_EQ(std::pair(before, total), std::pair(2 * thread_index(), 128));
  });
}

}  // namespace
}  // namespace tercet::gpu
