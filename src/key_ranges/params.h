#pragma once

#include "core/launch.h"

namespace tercet::key_ranges {

struct Params {
  const int32_t* offsets;  // null for one document in each batch row
  const int32_t* key_offsets;
  const int32_t* lengths;  // each of these three may be null
  const int32_t* key_lengths;
  const int32_t* remainders;
  int documents;
  Tokens queries;
  int keys;  // of a batch row
  bool causal;
  int window;
  int lookahead;
  int ratio;
  Rows start;
  Rows end;
};

// A document's used queries and keys.
struct Document {
  int64_t first_query = 0, queries = 0;
  int64_t first_key = 0, keys = 0;
  int64_t remainder = 0;
};

// The document that holds a query, or an empty one.
TERCET_HOST_DEVICE Document document_of(const Params& p, Token query) {
  int index = query.batch;
  Document found{0, p.queries.length, 0, p.keys};
  if (p.offsets) {  // bisect for the first document that ends after the query
    for (int high = p.documents; index < high;) {
      const int middle = index + (high - index) / 2;
      if (p.offsets[middle + 1] > query.row) {
        high = middle;
      } else {
        index = middle + 1;
      }
    }
    if (index == p.documents) return {};
    found.first_query = p.offsets[index];
    found.queries = p.offsets[index + 1] - found.first_query;
    found.first_key = p.key_offsets[index];
    found.keys = clamped<int64_t>(p.key_offsets[index + 1] - found.first_key, 0, kMaxExtent);
  }
  if (p.lengths) found.queries = clamped<int64_t>(p.lengths[index], 0, found.queries);
  if (p.key_lengths) found.keys = clamped<int64_t>(p.key_lengths[index], 0, found.keys);
  found.remainder = clamped<int64_t>(
      p.remainders ? p.remainders[index] : found.queries - p.ratio * found.keys, 0, p.ratio - 1);
  return found;
}

// Writes one query's range. Any offsets at all give a range, which its readers clamp.
TERCET_HOST_DEVICE void write_range(const Params& p, Token query) {
  const Document document = document_of(p, query);
  const int64_t later_queries = document.first_query + document.queries - 1 - query.row;
  int64_t start = 0, end = 0;
  if (later_queries >= 0) {
    // The keys that end after the query. ceil_div is exact here, as the remainder is below ratio.
    const int64_t unfinished =
        p.causal ? ceil_div<int64_t>(later_queries - document.remainder, p.ratio) : 0;
    const int64_t complete = document.keys - unfinished;
    start = document.first_key + (p.window && complete > p.window ? complete - p.window : 0);
    end = document.first_key + clamped<int64_t>(complete + p.lookahead, 0, document.keys);
  }
  *p.start.at<int32_t>(query) = static_cast<int32_t>(start);
  *p.end.at<int32_t>(query) = static_cast<int32_t>(end);
}

void run_cpu(const Params& p, Launch& launch);
void run_gpu(const Params& p, Launch& launch);

}  // namespace tercet::key_ranges
