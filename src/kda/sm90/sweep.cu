// KDA's recurrence on Hopper, 16 tokens at a time, in either direction (block.cuh has the letters):
//
//   forward   R = (I + N beta)^-1 (v - Ke S)             S  = decay S + Kf^T beta R
//             out = Qe S + P beta R
//   reverse   Y = (I + N^T beta)^-1 (P^T dO + Kf dS)     dS = decay dS + Qe^T dO - Ke^T beta Y
//
// A block takes one head of one segment of a document. Nothing but the results goes to memory.
//
//   8 preparing warps    each owns a stage: loads 16 tokens, prepares their      112 registers
//                        factors, and later writes their results
//   2 x carrier          holds 64 value channels of the transposed state         144
//
// With few heads, prepare.cu has made the factors on all SMs, and those warps only copy them.
//
// With values on the rows, each product's result is the next one's left operand, so a carrier's
// step needs no barrier and stays in registers. Operands of products are rounded to 16 bits.
#include "cuda/launch.cuh"
#include "kda/sm90/stage.cuh"

namespace tercet::kda::sm90 {
namespace {

using namespace gpu;

constexpr int kThreads = 4 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 128;
constexpr int kCarrierThreads = 2 * kWarpgroupThreads;

// What one block does.
struct Job {
  const Sweep& sweep;
  int head;
  Piece segment;
  int edges = int{segment.first} + 2 * int{segment.last};

  TERCET_DEVICE Job(const Inputs& p, const Sweeps& sweeps)
      : sweep(sweeps.list[block_index() % sweeps.count]),
        head(block_index() / sweeps.count % p.heads),
        segment(sweeps.segments[block_index() / sweeps.count / p.heads]) {}

  [[nodiscard]] TERCET_DEVICE bool reverse() const { return sweep.mode == Mode::kReverse; }
  [[nodiscard]] TERCET_DEVICE bool opens() const { return (edges >> int{reverse()} & 1) != 0; }
  [[nodiscard]] TERCET_DEVICE bool closes() const { return (edges << int{reverse()} & 2) != 0; }
  [[nodiscard]] TERCET_DEVICE int steps() const {
    return ceil_div(segment.span.length(), kBlockTokens);
  }

  [[nodiscard]] TERCET_DEVICE bool needed() const {
    if (!segment) return false;
    if (sweep.pass == Pass::kFinal) return closes() || sweep.results;
    return !closes() && (sweep.pass == Pass::kSummary || !opens());
  }

  // The cut at which the sweep enters or leaves the segment.
  [[nodiscard]] TERCET_DEVICE int cut(const Sweeps& sweeps, bool leaving) const {
    return sweeps.segments.cut_at(segment.span[leaving == reverse() ? 0 : segment.span.length()]);
  }

  [[nodiscard]] TERCET_DEVICE Span tokens(int step, bool backwards) const {
    const Span& all = segment.span;
    const int start = all.start + (backwards ? steps() - 1 - step : step) * kBlockTokens;
    return {all.batch, start, min(start + kBlockTokens, all.end)};
  }
};

// A warp's turns at its stage: fill(stage, tokens) puts a block's factors there.
template <class T, class Fill>
TERCET_DEVICE void feed(const Job& job, bool reverse, Stages<T>& stages, Fill fill) {
  const int own = uniform(warp_index() % kStages);
  Stage<T>& stage = stages.at[own];
  for (int step = own; step < job.steps(); step += kStages) {
    const Span tokens = job.tokens(step, reverse);
    load_tile(stage, kValues, job.sweep.values, tokens, job.head);
    fill(stage, tokens);
    fence_proxy_async();
    stage.full.arrive();

    stage.empty.wait(step / kStages);
    for_each_piece<T>(job.sweep.results, tokens, job.head,
                      [&](int token, int index, T* to, bool live) {
                        const uint4 bits = stage.octet(kValues, token, index);
                        if (live) *reinterpret_cast<uint4*>(to) = bits;
                      });
  }
}

// A carrier's rows of the transposed state.
struct State {
  Accumulator<kWidth> values;

  template <class Visit>
  TERCET_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const int value = warp_index() * 16 + fragment_row(lane_index(), i);
      visit(fragment_column(lane_index(), i), value, values[i]);
    }
  }

  TERCET_DEVICE void enter(const Sweeps& sweeps, const Job& job) {
    const Sweep& sweep = job.sweep;
    const bool continues = sweep.pass == Pass::kFinal && !job.opens();
    const bool identity = sweep.pass == Pass::kTransition || (job.opens() && sweep.from_identity);
    if (continues || (job.opens() && sweep.start)) {
      const States& from = continues ? sweep.cuts : sweep.start;
      const int index = continues ? job.cut(sweeps, false) : job.segment.document;
      for_each([&](int key, int value, float& x) { x = from.at(index, job.head, key, value); });
    } else {
      for_each([&](int key, int value, float& x) { x = identity && key == value ? 1 : 0; });
    }
  }

  TERCET_DEVICE void leave(const Sweeps& sweeps, const Job& job) {
    const Sweep& sweep = job.sweep;
    const bool final = sweep.pass == Pass::kFinal;
    if (final && !(job.closes() && sweep.end)) return;
    const States& to = final ? sweep.end : sweep.cuts;
    const int index = final ? job.segment.document : job.cut(sweeps, sweep.pass == Pass::kSummary);
    for_each([&](int key, int value, float x) { to.at(index, job.head, key, value) = x; });
    if (sweep.pass == Pass::kTransition && job.head == 0 && thread_index() == 0)
      sweeps.joined[index] = 1;
  }

  TERCET_DEVICE void decay(const float (&factors)[kWidth]) {
#pragma unroll
    for (int piece = 0; piece < kWidth / 16; ++piece) {
      const float4 own = reinterpret_cast<const float4*>(factors)[4 * piece + lane_index() % 4];
      const float columns[4] = {own.x, own.y, own.z, own.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) values[8 * piece + i] *= columns[own_column(i)];
    }
  }
};

// Keeps the state if this step enters a chunk from within its document.
template <Mode kMode>
TERCET_DEVICE void keep(const Inputs& p, const Job& job, int step,
                        const RegisterPanel (&state)[2]) {
  const Span tokens = job.tokens(step, kMode == Mode::kReverse);
  const int row = kMode == Mode::kReverse ? tokens.end : tokens.start;
  const bool at_cut = step == 0 ? !job.opens() : (row - job.segment.span.start) % kChunkTokens == 0;
  if (!at_cut || !job.sweep.checkpoints.pairs) return;
  uint32_t* to = job.sweep.checkpoints.before(p, {tokens.batch, row}, job.head);
  to += warp_index() * 32 * kWarpThreads + lane_index();
#pragma unroll
  for (int i = 0; i < 32; ++i) to[i * kWarpThreads] = state[i / 16].steps[i / 4 % 4].pairs[i % 4];
}

// d += a b, for a warp's 16 x 16 result.
template <class T>
TERCET_DEVICE void multiply_square(float* d, const Fragment& a, const Fragment& b) {
  mma<T>(d, a, b.pairs[0], b.pairs[2]);
  mma<T>(d + 4, a, b.pairs[1], b.pairs[3]);
}

template <class T, Mode kMode>
TERCET_DEVICE void carry(const Inputs& p, const Job& job, Stages<T>& stages, State& state) {
  constexpr bool kReverse = kMode == Mode::kReverse, kOutput = kMode == Mode::kOutput;
  const int steps = job.steps();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    Stage<T>& stage = stages.at[step % kStages];
    RegisterPanel rounded[2] = {RegisterPanel::round<T>(state.values),
                                RegisterPanel::round<T>(state.values + 32)};
    if (!kOutput) keep<kMode>(p, job, step, rounded);
    stage.full.wait(step / kStages);

    // What the state holds for the keys, and after those for the queries.
    Accumulator<kOutput ? 32 : 16> read;
    const auto readers = across(stage.tiles[0], kBlockTokens * (kReverse ? kEndKeys : kKeys));
    begin(rounded[0], rounded[1]);
    multiply<T, Into::kReplace>(read, rounded[0], readers);
    multiply<T>(read, rounded[1], readers + 1);
    wgmma_commit();
    if (!kReverse) state.decay(stage.block_decay);
    await(read);
    if (kReverse) state.decay(stage.block_decay);  // ptxas would add a wait if it came earlier

    const uint32_t place = RegisterPanel::address<true>(stage.tiles[warp_index() / 4], kValues);
    Fragment values = ldmatrix<true>(place);
    if constexpr (kReverse) {
      multiply_square<T>(read, values, stage.scores.template fragment<true>());
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 v = unpack<T>(values.pairs[i]);
        read[2 * i] = v.x - read[2 * i];
        read[2 * i + 1] = v.y - read[2 * i + 1];
      }
    }
    float solved[8] = {}, weighted[8];
    multiply_square<T>(solved, round_fragment<T>(read),
                       stage.inverse.template fragment<!kReverse>());
    const Fragment results = round_fragment<T>(solved);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // The gradient kernel scales the rounded results, and must find what the state was given.
      const float2 kept = unpack<T>(results.pairs[i / 2]);
      const float beta = stage.beta[fragment_column(lane_index(), i)];
      weighted[i] = (kOutput      ? solved[i]
                     : i % 2 == 0 ? kept.x
                                  : kept.y) *
                    (kReverse ? -beta : beta);
    }
    Fragment update = round_fragment<T>(weighted);
    if constexpr (kOutput)
      multiply_square<T>(read + 8, update, stage.scores.template fragment<false>());

    const auto tiles = down(stage.tiles[0]);
    begin(state.values, update.pairs, values.pairs);
    if (kReverse) wgmma<T, true, true>(state.values, values, tiles.step(kQueries));
    wgmma<T, true, true>(state.values, update, tiles.step(kReverse ? kKeys : kEndKeys));
    wgmma_commit();
    stmatrix<true>(place, kOutput ? round_fragment<T>(read + 8) : results);
    await(state.values);
    stage.empty.arrive();
  }
}

template <class Function>
TERCET_DEVICE void with_mode(Mode mode, Function function) {
  if (mode == Mode::kOutput) {
    function.template operator()<Mode::kOutput>();
  } else if (mode == Mode::kForward) {
    function.template operator()<Mode::kForward>();
  } else {
    function.template operator()<Mode::kReverse>();
  }
}

template <class T, bool kPrepared>
__global__ void __launch_bounds__(kThreads, 1)
    sweep_segment(const __grid_constant__ Inputs p, const __grid_constant__ Sweeps sweeps) {
  constexpr int kCarrierRegisters = kPrepared ? 192 : 144;
  const Job job(p, sweeps);
  if (!job.needed()) return;
  auto& stages = shared_storage<Stages<T>>();
  if (thread_index() < kStages) {
    stages.at[thread_index()].full.init(kWarpThreads);
    stages.at[thread_index()].empty.init(kCarrierThreads);
  }
  if (!kPrepared) stages.clear_scores();
  __syncthreads();

  if (warpgroup_index() < 2) {
    setmaxnreg<kCarrierRegisters, kLaunchRegisters>();
    State state;
    state.enter(sweeps, job);
    with_mode(job.sweep.mode, [&]<Mode kMode>() { carry<T, kMode>(p, job, stages, state); });
    state.leave(sweeps, job);
    return;
  }
  setmaxnreg<2 * kLaunchRegisters - kCarrierRegisters, kLaunchRegisters>();
  if constexpr (kPrepared) {
    feed(job, job.reverse(), stages, [&](Stage<T>& stage, Span tokens) {
      const int block = blocks_of(p).number_at(job.segment.document, tokens.start);
      auto& record = Record<T>::of(p, sweeps.records, block, job.head);
      const auto load = [](const uint4& from, uint4& to) {
        cp_async(shared_address(&to), &from, 16);
      };
      record.for_tiles(stage, load);
      record.for_small(job.reverse(), stage, load);
      cp_async_commit();
      cp_async_wait<0>();
    });
  } else {
    with_mode(job.sweep.mode, [&]<Mode kMode>() {
      const Preparer<T, kMode> preparer(p, job.head);
      feed(job, kMode == Mode::kReverse, stages,
           [&](Stage<T>& stage, Span tokens) { preparer.fill(stage, tokens); });
    });
  }
}

}  // namespace

void sweep(const Inputs& p, const Sweeps& sweeps, const Launch& launch) {
  const int64_t blocks = int64_t{sweeps.segments.count()} * p.heads * sweeps.count;
  gpu::with_half_type(p.dtype, [&]<class T>() {
    gpu::enqueue(launch, sweeps.records ? sweep_segment<T, true> : sweep_segment<T, false>,
                 {blocks, kThreads, sizeof(Stages<T>)}, p, sweeps);
  });
}

}  // namespace tercet::kda::sm90
