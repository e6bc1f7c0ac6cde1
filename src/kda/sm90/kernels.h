// KDA on Hopper, as its launchers see it. docs/design/kda.md has the whole plan.
#pragma once

#include "kda/params.h"

namespace tercet::kda::sm90 {

inline constexpr int kWidth = 128;
inline constexpr int kStateSize = kWidth * kWidth;
inline constexpr int kBlockTokens = 16;  // a sweep's step
inline constexpr int kChunkTokens = 64;  // the gradient kernel's unit of work

TERCET_HOST_DEVICE Pieces blocks_of(const Inputs& p) { return {p.documents, kBlockTokens}; }

// What prepare() writes for each block and head.
inline constexpr int kRecordBytes = 16512;

void prepare(const Inputs& p, std::byte* records, bool reverse_too, const Launch& launch);

// The states where two chunks meet, rounded to 16 bits, in the order of a sweep's registers.
struct Checkpoints {
  uint32_t* pairs = nullptr;  // null if none are kept

  static TERCET_HOST_DEVICE Pieces chunks(const Inputs& p) { return {p.documents, kChunkTokens}; }

  [[nodiscard]] TERCET_HOST_DEVICE uint32_t* before(const Inputs& p, Token token, int head) const {
    return pairs + (int64_t{chunks(p).cut_at(token)} * p.heads + head) * (kStateSize / 2);
  }
};

enum class Mode : uint8_t {
  kOutput,   // carries S forwards; its results are the output
  kForward,  // the same, with the errors R for results; it needs no queries
  kReverse,  // carries dS backwards; its results are Y, the gradient of v before beta scales it
};

// Documents may be cut into segments that different blocks sweep. That takes these passes.
enum class Pass : uint8_t {
  kSummary,     // what each segment by itself adds to the state at the next cut
  kTransition,  // the matrix M of each segment between two cuts
  kFinal,       // the sweep itself, from the true states
};

// One run of a recurrence through every document and head. Each tensor is optional.
struct Sweep {
  Mode mode;
  Rows values;  // v, or in reverse d_out
  Rows results;
  Checkpoints checkpoints;
  States start;  // where the sweep enters a document
  States end;
  bool from_identity = false;

  Pass pass = Pass::kFinal;
  States cuts;  // with a cut between segments in place of each document
};

// Sweeps that share a launch.
struct Sweeps {
  static constexpr int kMost = 4;

  Pieces segments;
  std::byte* records = nullptr;  // from prepare(); if null, each sweep prepares its own blocks
  int* joined = nullptr;  // for each cut: set if one segment leads from there to the next cut
  int count = 0;
  Sweep list[kMost] = {};

  void add(const Sweep& sweep) { list[count++] = sweep; }
};

void sweep(const Inputs& p, const Sweeps& sweeps, const Launch& launch);

// Turns the results of a summary pass, whose last sweep made the transitions, into true states.
void chain(const Inputs& p, const Sweeps& summaries, const Launch& launch);

// What the gradient kernel takes beside the caller's tensors. Y is in dv.
struct GradientScratch {
  // A chunk's sums: the gradient of each channel's bias, then parts of a_log's.
  static constexpr int kSums = kWidth + 16;

  Rows errors;
  Checkpoints states, d_states;
  Rows dq, dk;  // for each value head: the caller's own, unless heads are grouped
  float* sums;  // [chunks, heads, kSums], or null if the gate has no parameters
};

void gradients(const BackwardParams& p, const GradientScratch& scratch, const Launch& launch);

// Adds up the chunks' sums, and dq and dk over each group of heads, in a fixed order.
void sum_gradients(const BackwardParams& p, const GradientScratch& scratch, const Launch& launch);

}  // namespace tercet::kda::sm90
