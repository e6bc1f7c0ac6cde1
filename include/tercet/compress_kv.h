#pragma once

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet {

// Batched input puts B before the shapes of x, logits, out, starts and their gradients. C is D, or
// 2 D with the overlap. N is the number of documents: those of the offsets, or else the batch rows.
struct CompressKvInputs {
  TensorView x;       // bf16, fp16 or fp32 [T, C]
  TensorView logits;  // as x
  TensorView bias;    // optional, fp32 [ratio, C]: added to each group's logits

  // Optional, int32.
  TensorView offsets;      // [N + 1]
  TensorView key_offsets;  // [N + 1], only with offsets. By default keys follow each other
  TensorView lengths;      // [N]: use only this many of a document's first tokens

  int64_t ratio = 1;  // tokens per key, at most 1024
  bool overlap = false;
};

// Each whole group of `ratio` tokens of a document gives a key: for each channel, the sum of x
// weighted by the softmax of logits + bias over the group. With the overlap, a key pools the last D
// channels of its group and the first D of the document's previous group. Nothing else is read.
struct CompressKv {
  CompressKvInputs inputs;

  TensorView out;     // output, as x, [S, D]; rows that hold no key are zeros
  TensorView starts;  // output, int32 [S]: the first token of each key's own group, or -1
};

struct CompressKvBackward {
  CompressKvInputs inputs;
  TensorView d_out;

  // Outputs, each present exactly when its input is, and of the same shape and type.
  TensorView d_x, d_logits, d_bias;
};

TERCET_API Plan plan(const CompressKv& op, const Options& options = {});
TERCET_API void run(const CompressKv& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const CompressKvBackward& op, const Options& options = {});
TERCET_API void run(const CompressKvBackward& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
