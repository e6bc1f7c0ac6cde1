#pragma once

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet {

// The mask: query t sees the keys start[t] <= j < end[t]. Without one, it sees every key.
struct KeyRanges {
  TensorView start;  // int32 [T], shared by every batch row, or [B, T]
  TensorView end;
};

// Builds the mask of packed documents, or of one document in each batch row. In a causal one, the
// last query sees the last key, and a key that stands for several tokens is visible once its last
// token is. Queries outside every document's used part get an empty range.
struct BuildKeyRanges {
  TensorView offsets;      // int32 [documents + 1]; absent for one document in each batch row
  TensorView key_offsets;  // the same for keys
  int64_t num_keys = 0;    // the keys of a batch row, if there are no offsets

  // Optional, int32 [documents].
  TensorView lengths;      // use only this many of a document's first queries
  TensorView key_lengths;  // the same for keys
  TensorView remainders;   // tokens after the last key; by default, as many as the queries imply

  bool causal = true;
  int64_t window = 0;     // keep only this many keys up to the query's own; 0 keeps all
  int64_t lookahead = 0;  // also show this many keys after it
  int64_t ratio = 1;      // tokens per key

  KeyRanges ranges;  // output: [T], or without offsets also [documents, T]
};

TERCET_API Plan plan(const BuildKeyRanges& op, const Options& options = {});
TERCET_API void run(const BuildKeyRanges& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
