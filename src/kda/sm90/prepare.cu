// Prepares every block's factors ahead of the sweeps, on all SMs. Each warp takes blocks in turn.
#include <algorithm>

#include "cuda/launch.cuh"
#include "kda/sm90/stage.cuh"

namespace tercet::kda::sm90 {
namespace {

using namespace gpu;

constexpr int kThreads = kStages * kWarpThreads;

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    prepare_blocks(const __grid_constant__ Inputs p, std::byte* records, bool reverse_too) {
  auto& stages = shared_storage<Stages<T>>();
  stages.clear_scores();
  __syncthreads();

  const int own = uniform(warp_index());
  Stage<T>& stage = stages.at[own];
  const Pieces blocks = blocks_of(p);
  const auto store = [](uint4& to, const uint4& from) { to = from; };
  const auto items = static_cast<unsigned>(blocks.count() * p.heads);
  for (unsigned item = blockIdx.x * kStages + own; item < items; item += gridDim.x * kStages) {
    const int block = static_cast<int>(item / p.heads), head = static_cast<int>(item % p.heads);
    const Span tokens = blocks[block].span;
    if (tokens.length() == 0) continue;
    Preparer<T, Mode::kOutput>(p, head).fill(stage, tokens);
    __syncwarp();
    auto& record = Record<T>::of(p, records, block, head);
    record.for_tiles(stage, store);
    record.for_small(false, stage, store);
    __syncwarp();
    if (!reverse_too) continue;
    invert<true>(stage);
    __syncwarp();
    record.for_small(true, stage, store);
    __syncwarp();
  }
}

}  // namespace

void prepare(const Inputs& p, std::byte* records, bool reverse_too, const Launch& launch) {
  const int items = blocks_of(p).count() * p.heads;
  const int blocks = std::min(ceil_div(items, kStages), launch.multiprocessors());
  gpu::with_half_type(p.dtype, [&]<class T>() {
    gpu::enqueue(launch, prepare_blocks<T>, {blocks, kThreads, sizeof(Stages<T>)}, p, records,
                 reverse_too);
  });
}

}  // namespace tercet::kda::sm90
