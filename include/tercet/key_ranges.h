#pragma once

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet {

// The mask: query t sees the keys start[t] <= j < end[t]. Without one, it sees every key.
struct KeyRanges {
  TensorView start;  // int32 [T], shared by every batch row, or [B, T]
  TensorView end;
};

// Builds the mask of packed documents. In a causal one, the last query sees the last key, and a
// key that stands for several tokens is visible once its last token is. Queries outside every
// document get an empty range.
struct BuildKeyRanges {
  TensorView offsets;      // int32 [documents + 1]; absent for one document of T queries
  TensorView key_offsets;  // the same for keys
  int64_t keys = 0;        // the keys of that one document
  bool causal = true;
  int64_t window = 0;  // keep only this many newest keys; 0 keeps all
  int64_t ratio = 1;   // tokens per key

  KeyRanges ranges;  // output, [T]
};

TERCET_API Plan plan(const BuildKeyRanges& op, const Options& options = {});
TERCET_API void run(const BuildKeyRanges& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
