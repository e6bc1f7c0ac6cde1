// KDA's recurrence on Hopper, 16 tokens at a time, in either direction (block.cuh has the letters):
//
//   forward   R = (I - N)^-1 (v + Ke S)             S  = decay S + Kf^T R
//             out = Qe S + P R
//   reverse   Y = (I - N^T)^-1 (P^T dO + Kf dS)     dS = decay dS + Qe^T dO + Ke^T Y
//
// A block takes one head of one segment of a document. Nothing but the results goes to memory.
//
//   8 feeding warps   take steps in turn (feed.cuh)                    88 to 120 registers
//   2 x carrier       holds 64 value channels of the transposed state  136 to 168, by mode
//
// With values on the rows, each product's result is the next one's left operand, so a carrier's
// step needs no barrier and stays in registers. Operands of products are rounded to 16 bits. The
// state takes R and Y as they are stored, so the next step's make up for that rounding. Nothing
// makes up for Kf's, so a forward sweep without queries keeps a low part of Kf in their place.
#include "cuda/launch.cuh"
#include "cuda/split.cuh"
#include "kda/sm90/feed.cuh"

namespace tercet::kda::sm90 {
namespace {

using namespace gpu;

constexpr int kThreads = kCarrierThreads + kFeeders * kWarpThreads;
constexpr int kLaunchRegisters = 128;

// A carrier's rows of a transposed state.
struct State {
  Accumulator<kWidth> values;

  // Calls visit(element in memory, own element).
  template <class Visit>
  TERCET_DEVICE void for_each_in(const States& states, int index, int head, Visit visit) {
    const int thread = fresh_thread(), lane = thread % kWarpThreads;
    const int64_t key_stride = states.key_stride, row_stride = 8 * states.value_stride;
    float* first = &states.at(index, head, fragment_column(lane, 0),
                              thread / kWarpThreads * 16 + fragment_row(lane, 0));
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      visit(first[i % 2 * key_stride + own_row(i) * row_stride], values[i]);
      if (i % 4 == 3) first += 8 * key_stride;
    }
  }

  TERCET_DEVICE void set_diagonal(float x) {
    const int thread = fresh_thread(), lane = thread % kWarpThreads;
    const int offset =
        thread / kWarpThreads * 16 + fragment_row(lane, 0) - fragment_column(lane, 0);
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      values[i] = fragment_column(0, i) - fragment_row(0, i) == offset ? x : 0;
    }
  }

  TERCET_DEVICE void store(const States& to, int index, int head) {
    for_each_in(to, index, head, [](float& stored, float own) { stored = own; });
  }

  TERCET_DEVICE void enter(const Job& job) {
    const Sweep& sweep = job.sweep;
    if (job.summarises() || (job.opens() && !sweep.start)) {
      return set_diagonal(job.opens() && sweep.from_identity ? 1 : 0);
    }
    const States& from = job.opens() ? sweep.start : sweep.cuts;
    const int index = job.opens() ? job.segment.document : job.cut(false);
    for_each_in(from, index, job.head, [](float stored, float& own) { own = stored; });
  }

  TERCET_DEVICE void leave(const Job& job) {
    const bool to_cut = job.pass == Pass::kFirst;
    if (!to_cut && !(job.closes() && job.sweep.end)) return;
    store(to_cut ? job.sweep.cuts : job.sweep.end, to_cut ? job.cut(true) : job.segment.document,
          job.head);
  }

  // Decays 16 keys.
  template <class T>
  TERCET_DEVICE void decay(const Stage<T>& stage, int piece) {
    const Quartet own = load_floats<4>(stage.block_decay + 16 * piece + lane_index() % 4 * 4);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[8 * piece + i] *= own[own_column(i)];
  }

  template <class T>
  TERCET_DEVICE void decay(const Stage<T>& stage) {
#pragma unroll
    for (int piece = 0; piece < kWidth / 16; ++piece) decay(stage, piece);
  }
};

// Keeps the state wherever the sweep enters a chunk from within its document.
template <bool kReverse>
class Keeper {
 public:
  TERCET_DEVICE Keeper(const Inputs& p, const Job& job)
      : stride_((kReverse ? -p.heads : p.heads) * int64_t{kStateSize / 2}) {
    if (!job.sweep.checkpoints.pairs || job.summarises()) return;
    next_step_ = kReverse ? job.steps() % kChunkSteps : 0;
    if (next_step_ == 0 && job.opens()) next_step_ = kChunkSteps;
    if (next_step_ >= job.steps()) return;
    const Span tokens = job.tokens(next_step_, kReverse);
    to_ = job.sweep.checkpoints.before(p, tokens[kReverse ? kBlockTokens : 0], job.head);
    to_ += warp_index() * 32 * kWarpThreads + lane_index();
  }

  TERCET_DEVICE void offer(int step, const RegisterPanel (&state)[2]) {
    if (step != next_step_) return;
#pragma unroll
    for (int i = 0; i < 32; ++i)
      to_[i * kWarpThreads] = state[i / 16].steps[i / 4 % 4].pairs[i % 4];
    to_ += stride_;
    next_step_ += kChunkSteps;
  }

 private:
  static constexpr int kChunkSteps = kChunkTokens / kBlockTokens;

  int64_t stride_;
  int next_step_ = -1;
  uint32_t* to_ = nullptr;
};

template <class T>
TERCET_DEVICE uint32_t values_address(const Stage<T>& stage) {
  return RegisterPanel::address<true>(stage.tiles[warp_index() / 4], kValues);
}

template <class T>
TERCET_DEVICE void add_values(const Fragment& values, float* read) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 v = unpack<T>(values.pairs[i]);
    read[2 * i] += v.x;
    read[2 * i + 1] += v.y;
  }
}

// A step's R or Y. Where keys are alike, the inverse takes differences of what is given, so the
// sweeps that serve the gradients give it two parts.
template <class T, Mode kMode>
TERCET_DEVICE Fragment solve(const Stage<T>& stage, const float* given) {
  constexpr bool kReverse = kMode == Mode::kReverse;
  const Fragment inverse = stage.inverse.template fragment<!kReverse>();
  Fragment high, low;
#pragma unroll
  for (int i = 0; i < 4; ++i) split<T>(given[2 * i], given[2 * i + 1], high.pairs[i], low.pairs[i]);
  float solved[8] = {};
  multiply_square<T>(solved, high, inverse);
  if (kReverse || kMode == Mode::kForward) multiply_square<T>(solved, low, inverse);
  return round_fragment<T>(solved);
}

// The stage has no room for R beside the output, so a warp passes its part through first.
template <class T>
TERCET_DEVICE void write_errors(const Job& job, int step, Stage<T>& stage, const Fragment& errors) {
  stmatrix<true>(values_address(stage), errors);
  __syncwarp();
  const int thread = fresh_thread(), token = thread / 2 % 16, index = thread / 32 * 2 + thread % 2;
  const uint4 bits = stage.octet(kValues, token, index);
  const Span tokens = job.tokens(step, false);
  T* row = job.sweep.errors.at<T>(tokens[token], job.head);
  if (token < tokens.length()) reinterpret_cast<uint4*>(row)[index] = bits;
  __syncwarp();
}

template <class T, Mode kMode>
TERCET_DEVICE void carry(const Inputs& p, const Job& job, SweepStorage<T>& shared, State& state) {
  constexpr bool kReverse = kMode == Mode::kReverse, kOutput = kMode == Mode::kOutput;
  const int steps = uniform(job.steps());
  Keeper<kReverse> keeper(p, job);
  Cursor<kStages> cursor;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++cursor) {
    Stage<T>& stage = shared.stages[cursor.index];
    RegisterPanel rounded[2] = {RegisterPanel::round<T>(state.values),
                                RegisterPanel::round<T>(state.values + 32)};
    keeper.offer(step, rounded);
    stage.full.wait(cursor.phase);

    // What the state holds for the keys, and after those for the queries.
    Accumulator<kOutput ? 32 : 16> read;
    const auto readers = across(stage.tiles[0], kBlockTokens * (kReverse ? kEndKeys : kKeys));
    begin(rounded[0], rounded[1]);
    multiply<T, Into::kReplace>(read, rounded[0], readers);
    multiply<T>(read, rounded[1], readers + 1);
    wgmma_commit();
    if (kOutput) state.decay(stage);
    await(read);
    if (!kOutput) state.decay(stage);  // ptxas would add a wait if it came earlier

    Fragment values = ldmatrix<true>(values_address(stage));
    if constexpr (kReverse) {
      multiply_square<T>(read, values, stage.scores.template fragment<true>());
    } else {
      add_values<T>(values, read);
    }
    Fragment results = solve<T, kMode>(stage, read);
    if constexpr (kOutput)
      multiply_square<T>(read + 8, results, stage.scores.template fragment<false>());

    const auto tiles = down(stage.tiles[0]);
    begin(state.values, results.pairs, values.pairs);
    if (kReverse) wgmma<T, true, true>(state.values, values, tiles.step(kQueries));
    if (kMode == Mode::kForward) wgmma<T, true, true>(state.values, results, tiles.step(kQueries));
    wgmma<T, true, true>(state.values, results, tiles.step(kReverse ? kKeys : kEndKeys));
    wgmma_commit();
    if (kOutput && job.sweep.errors) write_errors(job, step, stage, results);
    stmatrix<true>(values_address(stage), kOutput ? round_fragment<T>(read + 8) : results);
    await(state.values);
    stage.empty.arrive();
  }
}

// M is a second state, from the identity and without values. There are no registers for rounded
// copies of both, so the keys read them piece by piece, with the warp's own products.
template <class T>
TERCET_DEVICE void summarise(const Job& job, SweepStorage<T>& shared) {
  State state, transition;
  state.set_diagonal(0);
  transition.set_diagonal(1);
  const int steps = uniform(job.steps());
  Cursor<kStages> cursor;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++cursor) {
    Stage<T>& stage = shared.stages[cursor.index];
    stage.full.wait(cursor.phase);
    float read[2][8] = {};
    const int lane = fresh_lane();
#pragma unroll
    for (int piece = 0; piece < kWidth / 16; ++piece) {
      const Fragment keys =
          ldmatrix(shared_address(&stage.octet(kKeys, lane % 16, 2 * piece | lane / 16)));
      multiply_square<T>(read[0], round_fragment<T>(state.values + 8 * piece), keys);
      multiply_square<T>(read[1], round_fragment<T>(transition.values + 8 * piece), keys);
      state.decay(stage, piece);
      transition.decay(stage, piece);
    }
    const int index = fresh_thread() / kWarpThreads * 2 + lane / 8 % 2;
    const uint4& values = stage.octet(kValues, lane / 16 * 8 + lane % 8, index);
    add_values<T>(ldmatrix<true>(shared_address(&values)), read[0]);
    Fragment updates[2] = {solve<T, Mode::kTransition>(stage, read[0]),
                           solve<T, Mode::kTransition>(stage, read[1])};
    const auto tiles = down(stage.tiles[0]);
    begin(state.values, transition.values, updates[0].pairs, updates[1].pairs);
    wgmma<T, true, true>(state.values, updates[0], tiles.step(kQueries));
    wgmma<T, true, true>(state.values, updates[0], tiles.step(kEndKeys));
    wgmma<T, true, true>(transition.values, updates[1], tiles.step(kEndKeys));
    finish(state.values, transition.values);
    stage.empty.arrive();
  }
  state.store(job.sweep.cuts, job.cut(true), job.head);
  transition.store(job.segments.transitions, job.cut(false), job.head);
  if (job.head == 0 && thread_index() == 0) job.segments.joined[job.cut(false)] = 1;
}

template <class T, Mode kMode>
TERCET_DEVICE void take_roles(const Inputs& p, const Job& job, SweepStorage<T>& shared) {
  constexpr int kCarrierRegisters = kMode == Mode::kTransition ? 168
                                    : kMode == Mode::kOutput   ? 144
                                                               : 136;
  if (warpgroup_index() >= 2) {
    setmaxnreg<2 * kLaunchRegisters - kCarrierRegisters, kLaunchRegisters>();
    return Feeder<T, kMode>(p, job, shared).run();
  }
  setmaxnreg<kCarrierRegisters, kLaunchRegisters>();
  if constexpr (kMode == Mode::kTransition) {
    summarise(job, shared);
  } else {
    State state;
    state.enter(job);
    carry<T, kMode>(p, job, shared, state);
    state.leave(job);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    sweep_segment(const __grid_constant__ Inputs p, const __grid_constant__ Sweeps sweeps,
                  Pass pass, const __grid_constant__ Segments segments) {
  const Sweep& sweep = sweeps.list[block_index() / (gridDim.x / sweeps.count)];
  const int head = block_index() % p.heads,
            number = block_index() / p.heads % segments.pieces.count();
  const Share share{head, p.key_head(head), segments.pieces[number]};
  if (!Job(sweep, segments, pass, share).needed()) return;
  auto& shared = shared_storage<SweepStorage<T>>();
  shared.init(p, share);
  __syncthreads();

  const Job job(sweep, segments, pass, shared.share);
  switch (static_cast<Mode>(uniform(static_cast<int>(job.mode())))) {
    case Mode::kOutput:
      return take_roles<T, Mode::kOutput>(p, job, shared);
    case Mode::kForward:
      return take_roles<T, Mode::kForward>(p, job, shared);
    case Mode::kReverse:
      return take_roles<T, Mode::kReverse>(p, job, shared);
    case Mode::kTransition:
      return take_roles<T, Mode::kTransition>(p, job, shared);
  }
}

}  // namespace

void sweep(const Inputs& p, const Sweeps& sweeps, Pass pass, const Segments& segments,
           const Launch& launch) {
  const int64_t blocks = int64_t{segments.pieces.count()} * p.heads * sweeps.count;
  gpu::with_half_type(p.dtype, [&]<class T>() {
    gpu::enqueue(launch, sweep_segment<T>, {blocks, kThreads, sizeof(SweepStorage<T>)}, p, sweeps,
                 pass, segments);
  });
}

}  // namespace tercet::kda::sm90
