// KDA on Hopper: which sweeps a call needs, and how they share the SMs.
#include <algorithm>
#include <limits>

#include "cuda/status.h"
#include "kda/common.h"
#include "kda/sm90/kernels.h"

namespace tercet::kda::sm90 {
namespace {

// Within these limits the segments' transitions fit into the last part of saved_bytes().
constexpr int kLeastChunks = 5, kMostCuts = 511;

// A sweep keeps one SM busy for each head and document. With few of those, documents are cut into
// segments at the price of a second pass. This picks the length with the least expected time,
// counted in the time that a sweep takes for one chunk.
int segment_tokens(const Inputs& p, int sweeps, int multiprocessors) {
  constexpr int kFillTime = 2, kChainTime = 4;
  const Tokens tokens = p.documents.tokens;
  const int chunks = std::max(ceil_div(tokens.length, kChunkTokens), 1);
  const auto pass_time = [&](int segments, int length) {
    const int64_t blocks = int64_t{segments} * tokens.batch * p.heads * sweeps;
    return ceil_div<int64_t>(blocks, multiprocessors) * (length + kFillTime);
  };
  int best = chunks;
  int64_t least = pass_time(1, chunks);
  const bool long_documents = tokens.count() / p.documents.count >= kChunkTokens;
  for (int wanted = 3; long_documents && wanted <= multiprocessors + 1; ++wanted) {
    const int length = ceil_div(chunks, wanted), segments = ceil_div(chunks, length);
    if (length < kLeastChunks || int64_t{segments - 1} * tokens.batch * p.heads > kMostCuts) break;
    // Documents that end early spread over the SMs by themselves, so the gain must be clear.
    const int64_t time = 9 * pass_time(segments - 1, length) / 4 + kChainTime + segments / 2;
    if (time < least) {
      least = time;
      best = length;
    }
  }
  return best * kChunkTokens;
}

// Takes the scratch of these sweeps, and unless that is all that is asked, runs them. The
// transitions go to `saved` if that is given, and a reverse sweep then finds them there.
void run(const Inputs& p, Sweeps sweeps, Launch& launch, std::byte* saved = nullptr) {
  const int64_t items = int64_t{Checkpoints::chunks(p).count()} * p.heads;
  if (4 * items > std::numeric_limits<int32_t>::max()) {
    throw Error("kda: sm90 must have under 2^29 heads over all chunks of 64 tokens, got " +
                std::to_string(items));
  }
  if (sweeps.count == 0 || p.documents.count == 0) return;
  Segments segments{{p.documents, segment_tokens(p, sweeps.count, launch.multiprocessors())}};
  const int cuts = segments.pieces.cuts();
  const int64_t cut_size = int64_t{p.heads} * kStateSize, size = cuts * cut_size;
  const auto states = [&](float* data) { return States{data, cut_size, kStateSize, 1, kWidth}; };
  float* transitions = saved ? reinterpret_cast<float*>(saved) : launch.take<float>(size + cuts);
  for (Sweep& own : sweeps) own.cuts = states(launch.take<float>(size));

  // Only a forward sweep can find the transitions.
  Sweeps first = sweeps;
  Sweep* finder =
      std::ranges::find_if(first, [](const Sweep& own) { return own.mode != Mode::kReverse; });
  const bool known = finder == first.end() && saved;
  if (finder == first.end() && !known) {
    first.add({.mode = Mode::kForward, .cuts = states(launch.take<float>(size))});
  }
  if (launch.planning()) return;

  if (cuts > 0) {
    segments.transitions = states(transitions);
    segments.joined = reinterpret_cast<int*>(transitions + size);
    if (!known) {
      finder->finds_transitions = true;
      gpu::check(cudaMemsetAsync(segments.joined, 0, cuts * sizeof(int),
                                 static_cast<cudaStream_t>(launch.stream())));
    }
    sweep(p, first, Pass::kFirst, segments, launch);
    chain(p, sweeps, segments, launch);
  }
  sweep(p, sweeps, Pass::kSecond, segments, launch);
}

// A 16-bit vector for each token and value head.
int64_t rows_bytes(const Inputs& p) {
  return int64_t{p.documents.tokens.count()} * p.heads * kWidth * sizeof(uint16_t);
}

Rows rows_at(const Inputs& p, std::byte* data) {
  const int64_t token_size = int64_t{p.heads} * kWidth;
  return {data, p.documents.tokens.length * token_size, token_size, kWidth};
}

Rows take_rows(const Inputs& p, Launch& launch) {
  return rows_at(p, launch.take<std::byte>(rows_bytes(p)));
}

Rows take_scales(const Inputs& p, Launch& launch) {
  const Tokens tokens = p.documents.tokens;
  return {launch.take<TokenScales>(int64_t{tokens.count()} * p.heads),
          int64_t{tokens.length} * p.heads, 1, tokens.length};
}

Checkpoints take_checkpoints(const Inputs& p, Launch& launch) {
  return {launch.take<uint32_t>(int64_t{Checkpoints::chunks(p).cuts()} * p.heads * kStateSize / 2)};
}

// What a forward sweep leaves for the gradients.
struct History {
  Rows errors;
  Checkpoints states;
  std::byte* transitions = nullptr;

  static History in(const Inputs& p, std::byte* saved) {
    if (!saved) return {};
    const int64_t bytes = rows_bytes(p);
    return {rows_at(p, saved), {reinterpret_cast<uint32_t*>(saved + bytes)}, saved + 3 * bytes};
  }
};

}  // namespace
}  // namespace tercet::kda::sm90

namespace tercet::kda {

using sm90::Mode;

void forward_sm90(const ForwardParams& p, Launch& launch) {
  const auto history = sm90::History::in(p, p.saved);
  sm90::Sweeps sweeps;
  sweeps.add({.mode = Mode::kOutput,
              .values = p.v,
              .results = p.out,
              .checkpoints = history.states,
              .start = p.initial,
              .end = p.final,
              .errors = history.errors});
  if (p.response || p.transition) {
    sweeps.add(
        {.mode = Mode::kOutput, .results = p.response, .end = p.transition, .from_identity = true});
  }
  sm90::run(p, sweeps, launch, history.transitions);
  if (!launch.planning()) clear_padding_gpu(p.documents, token_results(p), launch);
}

void backward_sm90(const BackwardParams& p, Launch& launch) {
  using namespace sm90;
  const bool grouped = p.heads != p.key_heads;
  const int64_t items = int64_t{Checkpoints::chunks(p).count()} * p.heads;
  const History history = p.saved ? History::in(p, p.saved)
                                  : History{take_rows(p, launch), take_checkpoints(p, launch)};
  const GradientScratch scratch{
      .errors = history.errors,
      .scales = take_scales(p, launch),
      .states = history.states,
      .d_states = take_checkpoints(p, launch),
      .dq = grouped ? take_rows(p, launch) : p.dq,
      .dk = grouped ? take_rows(p, launch) : p.dk,
      .sums = p.a_log || p.dt_bias ? launch.take<float>(items * GradientScratch::kSums) : nullptr,
  };
  Sweeps sweeps;
  sweeps.add(
      {Mode::kReverse, p.d_out, p.dv, scratch.d_states, p.d_final, p.d_initial, scratch.scales});
  if (!p.saved) sweeps.add({Mode::kForward, p.v, scratch.errors, scratch.states, p.initial});
  run(p, sweeps, launch, history.transitions);
  if (launch.planning()) return;
  gradients(p, scratch, launch);
  sum_gradients(p, scratch, launch);
  clear_padding_gpu(p.documents, token_results(p), launch);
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
