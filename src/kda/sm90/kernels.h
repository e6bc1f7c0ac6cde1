// KDA on Hopper, as its launchers see it. docs/design/kda.md has the whole plan.
#pragma once

#include "kda/params.h"

namespace tercet::kda::sm90 {

inline constexpr int kWidth = 128;
inline constexpr int kStateSize = kWidth * kWidth;
inline constexpr int kBlockTokens = 16;  // a sweep's step
inline constexpr int kChunkTokens = 64;  // the gradient kernel's unit of work

// What the reverse sweep has found out about one head of a token.
struct alignas(16) TokenScales {
  float q_inverse_norm, k_inverse_norm;
  float beta;
  float bound;  // the greater norm of scale q and beta k, after normalising
};

// The states where two chunks meet, rounded to 16 bits, in the order of a sweep's registers.
struct Checkpoints {
  uint32_t* pairs = nullptr;  // null if none are kept

  static TERCET_HOST_DEVICE Pieces chunks(const Inputs& p) { return {p.documents, kChunkTokens}; }

  [[nodiscard]] TERCET_HOST_DEVICE uint32_t* before(const Inputs& p, Token token, int head) const {
    return pairs + (int64_t{chunks(p).cut_at(token)} * p.heads + head) * (kStateSize / 2);
  }
};

enum class Mode : uint8_t {
  kOutput,      // carries S forwards; its results are the output
  kForward,     // the same, with the errors R for results; it needs no queries
  kReverse,     // carries dS backwards; its results are Y, the gradient of v before beta scales it
  kTransition,  // carries S and the transition matrix M forwards, and has no results
};

TERCET_HOST_DEVICE constexpr bool has_queries(Mode mode) {
  return mode == Mode::kOutput || mode == Mode::kReverse;
}

// One run of a recurrence through every document and head. Each tensor is optional.
struct Sweep {
  Mode mode;
  Rows values;  // v, or in reverse d_out
  Rows results;
  Checkpoints checkpoints;
  States start;  // where the sweep enters a document
  States end;
  Rows scales;  // TokenScales; in reverse only
  Rows errors;  // R, beside the output
  bool from_identity = false;
  bool finds_transitions = false;  // in its first pass; only forwards
  States cuts;                     // with a cut between segments in place of each document
};

// Documents may be cut into segments that different blocks sweep. That takes two passes.
enum class Pass : uint8_t {
  kFirst,   // sweeps the segment that opens a document, and summarises those between two cuts
  kSecond,  // sweeps the others, from their true states
};

struct Segments {
  Pieces pieces;
  States transitions;     // M of the segment that starts at each cut
  int* joined = nullptr;  // for each cut: set if one segment leads from there to the next cut
};

// The sweeps of one call. They share each launch, and the earlier ones start first.
struct Sweeps {
  int count = 0;
  Sweep list[3] = {};

  void add(const Sweep& sweep) { list[count++] = sweep; }
  Sweep* begin() { return list; }
  Sweep* end() { return list + count; }
};

void sweep(const Inputs& p, const Sweeps& sweeps, Pass pass, const Segments& segments,
           const Launch& launch);

// Turns the summaries that first passes have left at the cuts into true states.
void chain(const Inputs& p, const Sweeps& sweeps, const Segments& segments, const Launch& launch);

// What the gradient kernel takes beside the caller's tensors. Y is in dv.
struct GradientScratch {
  // A chunk's sums: the gradient of each channel's bias, then parts of a_log's.
  static constexpr int kSums = kWidth + 16;

  Rows errors, scales;
  Checkpoints states, d_states;
  Rows dq, dk;  // for each value head: the caller's own, unless heads are grouped
  float* sums;  // [chunks, heads, kSums], or null if the gate has no parameters
};

void gradients(const BackwardParams& p, const GradientScratch& scratch, const Launch& launch);

// Adds up the chunks' sums, and dq and dk over each group of heads, in a fixed order.
void sum_gradients(const BackwardParams& p, const GradientScratch& scratch, const Launch& launch);

}  // namespace tercet::kda::sm90
