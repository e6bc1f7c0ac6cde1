// KDA on Hopper: which sweeps a call needs, and how they share the SMs.
#include <algorithm>
#include <limits>

#include "cuda/status.h"
#include "kda/sm90/kernels.h"
#include "kda/sweep.cuh"

namespace tercet::kda::sm90 {
namespace {

// A sweep keeps one SM busy for each head and document. With too few of those, documents are cut
// into segments, at the price of two more passes. This picks the length with the least expected
// time, counted in the time that a sweep takes for one chunk.
int segment_tokens(const Inputs& p, const Sweeps& sweeps, int multiprocessors) {
  constexpr int kMostSegments = 32, kLaunchTime = 3, kSkipsPerChunkTime = 4;
  const int chunks = std::max(ceil_div(p.documents.tokens.length, kChunkTokens), 1);
  const auto reverse = std::count_if(sweeps.list, sweeps.list + sweeps.count,
                                     [](const Sweep& each) { return each.mode == Mode::kReverse; });
  const auto forward = sweeps.count - reverse;
  const auto waves = [&](int64_t blocks_per_head) {
    return ceil_div<int64_t>(blocks_per_head * p.heads, multiprocessors);
  };
  // A pass with these blocks for each head and batch row. sweep() says when directions mix.
  const auto pass_time = [&](int64_t forward_blocks, int64_t reverse_blocks, int length) {
    const int batch = p.documents.tokens.batch;
    const int64_t apart = waves(batch * forward_blocks) + waves(batch * reverse_blocks);
    const bool mixed = apart == 2 && waves(batch * (forward_blocks + reverse_blocks)) == 1;
    return mixed ? 3 * length / 2 : apart * length;
  };

  int best = chunks;
  int64_t least = pass_time(forward, reverse, chunks);
  for (int wanted = 2; wanted <= std::min(kMostSegments, chunks); ++wanted) {
    const int length = ceil_div(chunks, wanted), segments = ceil_div(chunks, length);
    const int64_t skips = waves(int64_t{p.documents.count} * (sweeps.count + 1));
    const int64_t time =
        pass_time(forward * (segments - 1) + segments - 2, reverse * (segments - 1), length) +
        pass_time(forward * segments, reverse * segments, length) + skips / kSkipsPerChunkTime +
        segments + 2 * kLaunchTime;
    if (time < least) {
      least = time;
      best = length;
    }
  }
  return best * kChunkTokens;
}

// Takes the scratch of these sweeps, and unless that is all that is asked, runs them.
void run(const Inputs& p, Sweeps sweeps, Launch& launch) {
  if (sweeps.count == 0) return;
  sweeps.segments = {p.documents, segment_tokens(p, sweeps, launch.multiprocessors())};
  const int64_t most_blocks = int64_t{Checkpoints::chunks(p).count()} * p.heads * Sweeps::kMost;
  if (most_blocks > std::numeric_limits<int32_t>::max()) {
    throw Error("kda: sm90 must have under 2^29 heads over all chunks and documents, got " +
                std::to_string(most_blocks / Sweeps::kMost));
  }

  if (const int cuts = sweeps.segments.cuts(); cuts > 0) {
    const auto take_states = [&] {
      const int64_t size = int64_t{p.heads} * kStateSize;
      return States{launch.take<float>(cuts * size), size, kStateSize, 1, kWidth};
    };
    Sweeps summaries{sweeps.segments, launch.take<int>(cuts)};
    for (int i = 0; i < sweeps.count; ++i) {
      Sweep& own = sweeps.list[i];
      own.cuts = take_states();
      summaries.add({.mode = own.mode == Mode::kReverse ? Mode::kReverse : Mode::kForward,
                     .values = own.values,
                     .start = own.start,
                     .from_identity = own.from_identity,
                     .pass = Pass::kSummary,
                     .cuts = own.cuts});
    }
    summaries.add({.mode = Mode::kForward, .pass = Pass::kTransition, .cuts = take_states()});
    if (launch.planning()) return;
    gpu::check(cudaMemsetAsync(summaries.joined, 0, cuts * sizeof(int),
                               static_cast<cudaStream_t>(launch.stream())));
    sweep(p, summaries, launch);
    chain(p, summaries, launch);
  }
  if (!launch.planning()) sweep(p, sweeps, launch);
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
  sm90::run(p, sweeps, launch);
  if (!launch.planning())
    clear_padding(p.documents, p.out, p.dtype, p.heads, p.value_width, launch);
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
