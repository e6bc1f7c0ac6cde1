#include "sparse_attention/sm90/ranges_dk.cuh"
#include "sparse_attention/sm90/ranges_dq.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

// So many dq blocks record a chunk about as fast as a dk block goes through it.
TERCET_HOST_DEVICE int dq_blocks_for(int tiles) {
  constexpr int kMost = 16;
  return clamped(1 + 3 * tiles / 2, 1, kMost);
}

// Consecutive chunks, and the blocks that the host provides for each. Those not needed end at once.
struct Slab {
  int first_chunk;
  int dq_blocks;
  int shares[kKeySets];  // pairs of dk blocks

  [[nodiscard]] TERCET_HOST_DEVICE int team() const {
    return dq_blocks + 2 * (shares[0] + shares[1]);
  }
};

struct Storage {
  union {
    ranges_dq::Storage dq;
    ranges_dk::Storage dk;
  };
  int ticket;
};

int chunk_count(const Inputs& p) {
  return p.queries.batch * ceil_div(p.queries.length, kChunkQueries);
}

// The count of blocks that have started, one for each query, and room for a warp to read on.
int64_t counter_count(int64_t chunks) { return 1 + chunks * kChunkQueries + kWarpThreads; }

TERCET_DEVICE Chunk chunk_of(const Inputs& p, const Records& records, const Slab& slab,
                             int number) {
  const int row_chunks = ceil_div(p.queries.length, kChunkQueries);
  const auto first_query = [&](int chunk) {
    return Token{chunk / row_chunks, chunk % row_chunks * kChunkQueries};
  };
  const auto index = [&](Token query) { return query.batch * p.queries.length + query.row; };
  const Token first = first_query(slab.first_chunk + number);
  return {first, index(first), index(first) - index(first_query(slab.first_chunk)),
          min(p.queries.length - first.row, kChunkQueries),
          records.counters + 1 + int64_t{number} * kChunkQueries};
}

// The most tiles that a query of the chunk records.
TERCET_DEVICE int most_tiles(const Chunk& chunk, const UsedSlots* used, const Records& records) {
  int tiles = 0;
#pragma unroll
  for (int first = 0; first < kChunkQueries; first += kWarpThreads) {
    const UsedSlots own = used[min(first + lane_index(), chunk.queries - 1)];
    if (records.hold(own)) tiles = max(tiles, own.pieces(kPanelSide));
  }
  return __reduce_max_sync(kAllLanes, tiles);
}

template <class T, bool kFixedPoint>
__global__ void __launch_bounds__(kRangesThreads, 1)
    ranges(const __grid_constant__ BackwardParams p,
           const __grid_constant__ BackwardScratch scratch, const __grid_constant__ Records records,
           const __grid_constant__ Slab slab) {
  // Roles go by the order of starting, so a dk block waits only for blocks that are under way.
  auto& shared = held_storage<Storage>();
  if (thread_index() == 0) shared.ticket = atomicAdd(records.counters, 1);
  __syncthreads();
  const int ticket = uniform(shared.ticket), place = ticket % slab.team();
  const Chunk chunk = chunk_of(p, records, slab, ticket / slab.team());

  if (place < slab.dq_blocks) {
    const UsedSlots* used = scratch.used + chunk.index;
    const int blocks = dq_blocks_for(most_tiles(chunk, used, records));
    if (place >= blocks) return;
    const int items = chunk.queries * ceil_div(p.heads, kPanelSide);
    ranges_dq::run<T>(p, scratch.delta, {chunk, place, blocks, items, used, records}, shared.dq);
  } else {
    const int pair = (place - slab.dq_blocks) / 2, set = pair < slab.shares[0] ? 0 : 1;
    const int channel = (place - slab.dq_blocks) % 2 * kLatentWidth / 2;
    const ranges_dk::Work work{chunk, set, pair - set * slab.shares[0], slab.shares[set], channel};
    ranges_dk::run<T, kFixedPoint>(p, scratch, records, work, shared.dk);
  }
}

}  // namespace

// Beside a list, reading q and d_out again for dk would cost as much as a window's adds do.
Records Records::take(const Inputs& p, Launch& launch) {
  const bool only_ranges = !p.sets[0].selection.listed && !p.sets[1].selection.listed;
  const bool key_major = only_ranges && p.widths.rope == 0;
  const int tiles = tiles_for(p.sets[0].selection) + tiles_for(p.sets[1].selection);
  if (!key_major || tiles == 0 || Item::count(p.queries, p.heads) == 0) return {};

  constexpr int64_t kSlabBytes = int64_t{1} << 30;
  const int64_t query_bytes = int64_t{ceil_div(p.heads, kPanelSide)} * tiles * 2 * kPanelBytes;
  const int chunk_queries = std::min(p.queries.length, kChunkQueries);
  const int64_t slab_chunks =
      std::clamp<int64_t>(kSlabBytes / (chunk_queries * query_bytes), 1, chunk_count(p));
  const int64_t slab_queries = std::min<int64_t>(slab_chunks * chunk_queries, p.queries.count());
  return {launch.take<std::byte>(slab_queries * query_bytes), tiles, static_cast<int>(slab_chunks),
          launch.take<int>(counter_count(slab_chunks))};
}

void differentiate_ranges(const BackwardParams& p, const BackwardScratch& scratch,
                          const Records& records, const Launch& launch) {
  if (records.tiles < 0) return;
  const auto shares_of = [&](int set) {
    return ceil_div(Records::tiles_for(p.sets[set].selection), ranges_dk::kAdders);
  };
  const auto stream = static_cast<cudaStream_t>(launch.stream());
  for (int first = 0; first < chunk_count(p); first += records.slab_chunks) {
    const int chunks = std::min(chunk_count(p) - first, records.slab_chunks);
    const Slab slab{first, dq_blocks_for(records.tiles), {shares_of(0), shares_of(1)}};
    check(cudaMemsetAsync(records.counters, 0, counter_count(chunks) * sizeof(int), stream));
    const Grid grid{int64_t{chunks} * slab.team(), kRangesThreads, sizeof(Storage)};
    with_half_type(p.dtype, [&]<class T>() {
      const auto kernel = launch.deterministic() ? ranges<T, true> : ranges<T, false>;
      enqueue(launch, kernel, grid, p, scratch, records, slab);
    });
  }
}

}  // namespace tercet::sparse_attention::sm90
