// KDA on Hopper: which sweeps a call needs, and how they share the SMs.
#include <algorithm>
#include <limits>

#include "cuda/status.h"
#include "kda/sm90/kernels.h"
#include "kda/sweep.cuh"

namespace tercet::kda::sm90 {
namespace {

// Documents are cut into segments at the price of two more passes. This picks the length with the
// least expected time, counted in the time that a prepared sweep takes for one chunk.
int segment_tokens(const Inputs& p, int sweeps, int multiprocessors) {
  constexpr int kMostSegments = 32, kLaunchTime = 4, kLinkTime = 3, kLinkBlocks = 16;
  const int chunks = std::max(ceil_div(p.documents.tokens.length, kChunkTokens), 1);
  const auto waves = [&](int64_t blocks_per_head, int rows) {
    return ceil_div<int64_t>(blocks_per_head * rows * p.heads, multiprocessors);
  };
  const int batch = p.documents.tokens.batch;
  int best = chunks;
  int64_t least = waves(sweeps, batch) * chunks;
  for (int wanted = 2; wanted <= std::min(kMostSegments, chunks); ++wanted) {
    const int length = ceil_div(chunks, wanted), segments = ceil_div(chunks, length);
    const int64_t summaries = waves(sweeps * (segments - 1) + segments - 2, batch) * length;
    const int64_t links = waves(sweeps * kLinkBlocks, batch) * (segments - 2) * kLinkTime;
    const int64_t skips = waves(sweeps + 1, p.documents.count);
    const int64_t time =
        summaries + links + skips + waves(sweeps * segments, batch) * length + 2 * kLaunchTime;
    if (time < least) {
      least = time;
      best = length;
    }
  }
  return best * kChunkTokens;
}

// A sweep keeps one SM busy for each head. With few heads, all SMs first prepare its blocks, which
// is most of its work, and then they share long documents out by segments.
void run_with_few_heads(const Inputs& p, Sweeps sweeps, Launch& launch) {
  sweeps.segments = {p.documents, segment_tokens(p, sweeps.count, launch.multiprocessors())};
  sweeps.records = launch.take<std::byte>(int64_t{blocks_of(p).count()} * p.heads * kRecordBytes);
  const int cuts = sweeps.segments.cuts();
  const auto take_states = [&] {
    const int64_t size = int64_t{p.heads} * kStateSize;
    return States{launch.take<float>(cuts * size), size, kStateSize, 1, kWidth};
  };
  Sweeps summaries{sweeps.segments, sweeps.records, launch.take<int>(cuts)};
  bool any_reverse = false;
  for (int i = 0; i < sweeps.count; ++i) {
    Sweep& own = sweeps.list[i];
    own.cuts = take_states();
    any_reverse |= own.mode == Mode::kReverse;
    summaries.add({.mode = own.mode == Mode::kReverse ? Mode::kReverse : Mode::kForward,
                   .values = own.values,
                   .start = own.start,
                   .from_identity = own.from_identity,
                   .pass = Pass::kSummary,
                   .cuts = own.cuts});
  }
  summaries.add({.mode = Mode::kForward, .pass = Pass::kTransition, .cuts = take_states()});
  if (launch.planning()) return;

  prepare(p, sweeps.records, any_reverse, launch);
  if (cuts > 0) {
    gpu::check(cudaMemsetAsync(summaries.joined, 0, cuts * sizeof(int),
                               static_cast<cudaStream_t>(launch.stream())));
    sweep(p, summaries, launch);
    chain(p, summaries, launch);
  }
  sweep(p, sweeps, launch);
}

// Takes the scratch of these sweeps, and unless that is all that is asked, runs them.
void run(const Inputs& p, const Sweeps& sweeps, Launch& launch) {
  const Tokens tokens = p.documents.tokens;
  const int64_t blocks = int64_t{blocks_of(p).count()} * p.heads;
  if (blocks * Sweeps::kMost > std::numeric_limits<int32_t>::max()) {
    throw Error("kda: sm90 must have under 2^29 heads over all blocks of 16 tokens, got " +
                std::to_string(blocks));
  }
  if (sweeps.count == 0 || p.documents.count == 0) return;
  const bool few_heads = 2 * int64_t{tokens.batch} * p.heads <= launch.multiprocessors();
  const bool long_documents = tokens.count() / p.documents.count >= kChunkTokens;
  if (few_heads && long_documents) return run_with_few_heads(p, sweeps, launch);

  // Neighbouring SMs share an instruction cache, which holds the code of only one such sweep.
  for (int i = 0; i < sweeps.count && !launch.planning(); ++i) {
    Sweeps alone{{p.documents, std::max(tokens.length, 1)}};
    alone.add(sweeps.list[i]);
    sweep(p, alone, launch);
  }
}

// A 16-bit vector for each token and value head.
Rows take_rows(const Inputs& p, Launch& launch) {
  const int64_t token_size = int64_t{p.heads} * kWidth;
  return {launch.take<uint16_t>(p.documents.tokens.count() * token_size),
          p.documents.tokens.length * token_size, token_size, kWidth};
}

Checkpoints take_checkpoints(const Inputs& p, Launch& launch) {
  return {launch.take<uint32_t>(int64_t{Checkpoints::chunks(p).cuts()} * p.heads * kStateSize / 2)};
}

}  // namespace
}  // namespace tercet::kda::sm90

namespace tercet::kda {

using sm90::Mode;

void forward_sm90(const ForwardParams& p, Launch& launch) {
  sm90::Sweeps sweeps;
  sweeps.add(
      {.mode = Mode::kOutput, .values = p.v, .results = p.out, .start = p.initial, .end = p.final});
  if (p.response || p.transition) {
    sweeps.add(
        {.mode = Mode::kOutput, .results = p.response, .end = p.transition, .from_identity = true});
  }
  sm90::run(p, sweeps, launch);
  if (launch.planning()) return;
  clear_padding(p.documents, p.out, p.dtype, p.heads, p.value_width, launch);
  if (p.response) clear_padding(p.documents, p.response, p.dtype, p.heads, p.key_width, launch);
}

void backward_sm90(const BackwardParams& p, Launch& launch) {
  using namespace sm90;
  const bool grouped = p.heads != p.key_heads;
  const int64_t items = int64_t{Checkpoints::chunks(p).count()} * p.heads;
  const GradientScratch scratch{
      .errors = take_rows(p, launch),
      .states = take_checkpoints(p, launch),
      .d_states = take_checkpoints(p, launch),
      .dq = grouped ? take_rows(p, launch) : p.dq,
      .dk = grouped ? take_rows(p, launch) : p.dk,
      .sums = p.a_log || p.dt_bias ? launch.take<float>(items * GradientScratch::kSums) : nullptr,
  };
  Sweeps sweeps;
  sweeps.add({Mode::kReverse, p.d_out, p.dv, scratch.d_states, p.d_final, p.d_initial});
  sweeps.add({Mode::kForward, p.v, scratch.errors, scratch.states, p.initial});
  run(p, sweeps, launch);
  if (launch.planning()) return;
  gradients(p, scratch, launch);
  sum_gradients(p, scratch, launch);
  clear_padding(p.documents, p.dq, p.dtype, p.key_heads, kWidth, launch);
  clear_padding(p.documents, p.dk, p.dtype, p.key_heads, kWidth, launch);
  clear_padding(p.documents, p.dv, p.dtype, p.heads, kWidth, launch);
  clear_padding(p.documents, p.dg, p.gate_dtype, p.heads, kWidth, launch);
  clear_padding(p.documents, p.d_beta, p.beta_dtype, 1, p.heads, launch);
}

void summary_sm90(const SummaryParams& p, Launch& launch) {
  sm90::Sweeps sweeps;
  if (p.state) sweeps.add({.mode = Mode::kForward, .values = p.v, .end = p.state});
  if (p.transition)
    sweeps.add({.mode = Mode::kForward, .end = p.transition, .from_identity = true});
  if (p.gradient) sweeps.add({.mode = Mode::kReverse, .values = p.d_out, .end = p.gradient});
  sm90::run(p, sweeps, launch);
}

}  // namespace tercet::kda
