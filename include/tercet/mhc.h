// Manifold-constrained hyper-connections: n residual streams of width C. docs/mhc.md has the maths.
//
// Shapes are given for T tokens; all of them may start with [B, T] instead, if one stride steps
// through the tokens. Streams and branches are bf16, fp16 or fp32, and may be strided. Every other
// tensor is fp32 and contiguous. M is n^2 + 2 n, or n for the head.
#pragma once

#include <limits>

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet {

// A branch's output, and the weights that merge it into the streams.
struct MhcBranch {
  TensorView h_out;   // [T, C]
  TensorView h_post;  // [T, n]
  TensorView h_res;   // [T, n, n], from stream i to stream j
};

// y[j] = sum_i h_res[i, j] x[i] + h_post[j] h_out. An absent h_res is the identity.
struct MhcPost {
  TensorView x;  // [T, n, C]
  MhcBranch branch;

  TensorView y;  // output, as x
};

struct MhcPostBackward {
  TensorView x;
  MhcBranch branch;
  TensorView d_y;

  TensorView d_x;      // output
  MhcBranch d_branch;  // outputs
};

// The projection is divided by sqrt(mean square + norm_eps), or in Megatron by rms + norm_eps.
enum class MhcVariant : uint8_t { kDeepSeek, kMegatron };

struct MhcPreInputs {
  TensorView x;        // [T, n, C]
  MhcBranch previous;  // optional: merged into x first, and the rest reads the result
  TensorView pre_mix;  // optional, [T, n]: collapses the streams in place of h_pre
  TensorView phi;      // [M, n C]
  TensorView alpha;    // [3], or [1] for the head
  TensorView bias;     // [M]
  bool head = false;   // there are no post and res rows
  int64_t iterations = 20;
  double eps = 1e-6;
  double norm_eps = 1e-6;
  double clamp_min = -std::numeric_limits<double>::infinity();
  double clamp_max = std::numeric_limits<double>::infinity();
  MhcVariant variant = MhcVariant::kDeepSeek;
};

// The results that carry gradients.
struct MhcPreResults {
  TensorView streams;  // [T, n, C]; written only after a previous branch
  TensorView h_in;     // [T, C]
  TensorView h_post;   // [T, n]; not for the head
  TensorView h_res;    // [T, n, n]; not for the head
  TensorView h_pre;    // [T, n]
};

// The course of Sinkhorn's 2 I steps, with the tokens in one dimension. All three, or none.
struct MhcTrace {
  TensorView logits;    // [T, n, n], before the clamp
  TensorView sums;      // [2 I, T, n]
  TensorView matrices;  // [2 I, T, n, n]
};

// Derives the three sets of weights from the streams, and collapses them into a branch's input.
struct MhcPre {
  MhcPreInputs inputs;

  MhcPreResults results;  // outputs
  TensorView projection;  // output, [T, M]
  TensorView inv_rms;     // output, [T, 1]
  MhcTrace trace;         // optional outputs
};

struct MhcPreBackward {
  MhcPreInputs inputs;
  TensorView streams;  // only after a previous branch
  TensorView projection, inv_rms;
  // All but h_in may be absent, for zero. Without a previous branch, `streams` is added to d_x.
  MhcPreResults d_results;

  TensorView d_x;  // outputs from here on, for the inputs that are present
  MhcBranch d_previous;
  TensorView d_pre_mix, d_phi, d_alpha, d_bias;
};

TERCET_API Plan plan(const MhcPost& op, const Options& options = {});
TERCET_API void run(const MhcPost& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const MhcPostBackward& op, const Options& options = {});
TERCET_API void run(const MhcPostBackward& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const MhcPre& op, const Options& options = {});
TERCET_API void run(const MhcPre& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const MhcPreBackward& op, const Options& options = {});
TERCET_API void run(const MhcPreBackward& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
