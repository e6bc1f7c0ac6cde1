// The indexer's scores on any card: a block takes one query and a chunk of keys.
#include "cuda/chunk.cuh"
#include "index_topk/slabs.cuh"

namespace tercet::index_topk {
namespace {

using namespace gpu;

template <class T>
__global__ void __launch_bounds__(kTileThreads, 4)
    scores(const __grid_constant__ Params p, Slab slab) {
  const int row = slab.block_first_row(), chunk = slab.block_first_key();
  const Token query = slab.query(row);
  const KeyList keys = p.selection[query];
  write_index_scores<T>(p, query, keys, max(chunk - keys.start, 0),
                        min(chunk + kChunkKeys - keys.start, keys.slots),
                        slab.scores + row * slab.pitch + keys.start);
}

void score_slab(const Params& p, const Launch& launch, const Slab& slab) {
  with_float_type(p.dtype, [&]<class T>() {
    enqueue(launch, scores<T>, {slab.blocks(), kTileThreads}, p, slab);
  });
}

}  // namespace

void run_cuda(const Params& p, Launch& launch) { run_by_slabs(p, launch, 1, score_slab); }

}  // namespace tercet::index_topk
