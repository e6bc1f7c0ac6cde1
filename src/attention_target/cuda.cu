// The indexer's target on any card: a block takes one query.
#include "attention_target/params.h"
#include "cuda/chunk.cuh"

namespace tercet::attention_target {
namespace {

using namespace gpu;

template <class T>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks)
    target(const __grid_constant__ Params p) {
  __shared__ TileStorage shared;
  const Token query = p.queries[block_index()];
  const KeyList list = p.keys.selection[query];
  const auto probability = [&](float lse, float dot) {
    return ex2((p.scale * dot - lse) * kLog2E);
  };
  write_slots(list, 0, list.slots, p.target.at<float>(query), [&](const int* keys) {
    const float sum = sum_over_heads<T>(p.q, p.keys.rows, p.widths, query, p.heads,
                                        p.lse.at<float>(query), keys, shared, probability);
    return sum / static_cast<float>(p.heads);
  });
}

}  // namespace

void run_cuda(const Params& p, Launch& launch) {
  if (launch.planning()) return;
  with_float_type(p.dtype, [&]<class T>() {
    enqueue(launch, target<T>, {p.queries.count(), kTileThreads}, p);
  });
}

}  // namespace tercet::attention_target
