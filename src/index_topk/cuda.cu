// The indexer's scores on any card: a block takes one query and a chunk of keys.
//
// The tiles take neither FP8 nor pages. Such keys are first copied to scratch in order, and FP8
// becomes bf16, which holds it exactly. FP8 queries follow a slab at a time.
#include "cuda/chunk.cuh"
#include "index_topk/slabs.cuh"

namespace tercet::index_topk {
namespace {

using namespace gpu;

constexpr int kChunkKeys = 4096;

// A warp copies one vector, or zeros if `from` is null.
template <class T, class Stored>
TERCET_DEVICE void copy_vector(T* to, const Stored* from, int width) {
  for (int i = lane_index(); i < width; i += kWarpThreads) {
    to[i] = static_cast<T>(from ? static_cast<float>(from[i]) : 0.0F);
  }
}

template <class T, class Stored>
__global__ void __launch_bounds__(kPassThreads) copy_keys(Params p, T* to) {
  const Tokens keys{p.queries.batch, p.selection.keys};
  if (warp_in_grid() >= keys.count()) return;
  const Token place = p.pages.place_of(keys[static_cast<int>(warp_in_grid())]);
  copy_vector(to + warp_in_grid() * p.width,
              place.batch < 0 ? nullptr : p.k.at<const Stored>(place), p.width);
}

__global__ void __launch_bounds__(kPassThreads) copy_queries(Params p, Slab slab, bf16* to) {
  const auto row = static_cast<int>(warp_in_grid() / p.heads);
  const auto head = static_cast<int>(warp_in_grid() % p.heads);
  if (row >= slab.groups) return;
  copy_vector(to + warp_in_grid() * p.width, p.q.at<const Fp8>(slab.query(row), head), p.width);
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, 4)
    scores(const __grid_constant__ Params p, Slab slab,
           const __grid_constant__ IndexerParams plain) {
  // Neighbouring blocks share a chunk, and so its keys in L2.
  const int row = block_index() % slab.groups, chunk = block_index() / slab.groups * kChunkKeys;
  const Token query = slab.query(row);
  const KeyList keys = p.selection[query];
  const int first = max(chunk - keys.start, 0);
  const int end = min(chunk + kChunkKeys - keys.start, keys.slots);
  float* to = slab.scores + row * slab.pitch + keys.start;
  write_index_scores<T>(plain, query, keys, first, end, to);
  if (!p.k_scales) return;
  // Each thread has written these very slots.
  for (int slot = first + thread_index(); slot < end; slot += kTileThreads) {
    const Token place = p.pages.place_of({query.batch, keys.start + slot});
    if (place.batch >= 0) to[slot] *= *p.k_scales.at<const float>(place);
  }
}

template <class T, class Stored>
void run(const Params& p, Launch& launch) {
  constexpr bool kWiden = !std::is_same_v<T, Stored>;
  const int64_t query_size = kWiden ? int64_t{p.heads} * p.width : 0;
  const int64_t copied_keys =
      kWiden || p.pages.size ? int64_t{p.queries.batch} * p.selection.keys : 0;
  const Slabs slabs(p, launch, 1, query_size * int64_t{sizeof(T)});
  T* q = launch.take<T>(slabs.rows() * query_size);
  T* k = launch.take<T>(copied_keys * p.width);
  if (launch.planning()) return;

  IndexerParams plain = static_cast<const IndexerParams&>(p);
  if (copied_keys) plain.k = {k, int64_t{p.selection.keys} * p.width, p.width};
  enqueue(launch, copy_keys<T, Stored>, warp_each(copied_keys), p, k);
  slabs.run(p, launch, [&](const Slab& slab) {
    if constexpr (kWiden) {
      enqueue(launch, copy_queries, warp_each(int64_t{slab.groups} * p.heads), p, slab, q);
      // Rows that would be the whole call's, of which only the slab's exist.
      plain.q = {q - slab.first_group * query_size, p.queries.length * query_size, query_size,
                 p.width};
    }
    const int64_t chunks = ceil_div<int64_t>(slab.pitch, kChunkKeys);
    enqueue(launch, scores<T>, {slab.groups * chunks, kTileThreads}, p, slab, plain);
  });
}

}  // namespace

void run_cuda(const Params& p, Launch& launch) {
  if (p.dtype == DType::kFloat8E4M3) return run<bf16, Fp8>(p, launch);
  with_float_type(p.dtype, [&]<class T>() { run<T, T>(p, launch); });
}

}  // namespace tercet::index_topk
