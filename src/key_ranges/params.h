#pragma once

#include "core/launch.h"

namespace tercet::key_ranges {

struct Params {
  const int32_t* offsets;  // null for one document
  const int32_t* key_offsets;
  int documents;
  int queries;
  int keys;  // of that one document
  bool causal;
  int window;
  int ratio;
  int32_t* start;
  int32_t* end;
};

// Writes one query's range. Any offsets at all give a range, which its readers clamp.
TERCET_HOST_DEVICE void write_range(const Params& p, int query) {
  int64_t first_query = 0, queries = p.queries, first_key = 0, keys = p.keys;
  if (p.offsets) {
    int low = 0, high = p.documents;  // bisect for the first document that ends after the query
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (p.offsets[middle + 1] > query) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    if (low == p.documents) {
      p.start[query] = p.end[query] = 0;
      return;
    }
    first_query = p.offsets[low];
    queries = p.offsets[low + 1] - first_query;
    first_key = p.key_offsets[low];
    keys = clamped<int64_t>(p.key_offsets[low + 1] - first_key, 0, kMaxExtent);
  }
  const auto leftover = clamped<int64_t>(queries - p.ratio * keys, 0, p.ratio - 1);
  const int64_t tokens_so_far = p.ratio * keys + leftover - queries + (query - first_query) + 1;
  const int64_t visible = p.causal ? clamped<int64_t>(tokens_so_far / p.ratio, 0, keys) : keys;
  const int64_t too_old = p.window && visible > p.window ? visible - p.window : 0;
  p.start[query] = static_cast<int32_t>(first_key + too_old);
  p.end[query] = static_cast<int32_t>(first_key + visible);
}

void run_cpu(const Params& p, Launch& launch);
void run_gpu(const Params& p, Launch& launch);

}  // namespace tercet::key_ranges
