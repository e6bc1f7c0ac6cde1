#include "sparse_attention/sm90/ranges.cuh"

namespace tercet::sparse_attention::sm90 {

// Beside a list, reading q and d_out again for dk would cost as much as a window's adds do.
Records Records::take(const Inputs& p, Launch& launch) {
  const bool only_ranges = !p.sets[0].selection.listed && !p.sets[1].selection.listed;
  const bool key_major = only_ranges && p.widths.rope == 0;
  const int tiles = tiles_for(p.sets[0].selection) + tiles_for(p.sets[1].selection);
  if (!key_major || tiles == 0 || Item::count(p.queries, p.heads) == 0) return {};

  constexpr int64_t kSlabBytes = int64_t{1} << 30;
  const int64_t query_bytes = int64_t{ceil_div(p.heads, kPanelSide)} * tiles * 2 * kPanelBytes;
  const int chunk_queries = std::min(p.queries.length, kChunkQueries);
  const int64_t slab_chunks = std::max<int64_t>(kSlabBytes / (chunk_queries * query_bytes), 1);
  const int64_t slab_queries = std::min<int64_t>(slab_chunks * chunk_queries, p.queries.count());
  return {launch.take<std::byte>(slab_queries * query_bytes), tiles, static_cast<int>(slab_chunks)};
}

void differentiate_ranges(const BackwardParams& p, const BackwardScratch& scratch,
                          const Records& records, const Launch& launch) {
  if (records.tiles < 0) return;
  const int row_chunks = ceil_div(p.queries.length, kChunkQueries);
  const auto first_query = [&](int chunk) {
    return chunk / row_chunks * p.queries.length + chunk % row_chunks * kChunkQueries;
  };
  for (int first = 0, left = p.queries.batch * row_chunks; left > 0;) {
    const int chunks = std::min(left, records.slab_chunks);
    const Slab slab{first, chunks, first_query(first), first_query(first + chunks)};
    start_ranges_dq(p, scratch, records, slab, launch);
    start_ranges_dk(p, scratch, records, slab, launch);
    first += chunks;
    left -= chunks;
  }
}

}  // namespace tercet::sparse_attention::sm90
