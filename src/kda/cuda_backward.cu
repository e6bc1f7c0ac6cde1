// The backward pass on any card, in fp32 and without atomics.
//
// Two sweeps save S and dS where pieces of 256 tokens meet. Then, for as many pieces at a time as
// the scratch holds, two more leave trails. Once u and y are known a state's rows never mix, so a
// thread replays one row through 16 tokens and sums its gradients over the columns:
//
//   dq = S d_out    dk = dS (beta u) - S' (beta y)    dg = S' . dS'    dbeta = u . y
//
// S' is the state after its decay. No term of dg cancels, however strong that is.
#include <algorithm>

#include "kda/sweep.cuh"
#include "kda/tokens.cuh"

namespace tercet::kda {
namespace {

using namespace gpu;

constexpr int kPiece = 256;
constexpr int64_t kRoundBytes = int64_t{512} << 20;
constexpr int kMaxRoundPieces = 4096;

// The pieces whose trails are in the scratch.
struct Round {
  Pieces pieces;
  int first;
  int count;
  Trail forward, reverse;
  float2* parameter_sums;  // optional: d_dt_bias and d_a_log by stride, head and key

  [[nodiscard]] TERCET_HOST_DEVICE int piece_strides() const { return pieces.length / kStride; }
  [[nodiscard]] TERCET_HOST_DEVICE int strides() const { return count * piece_strides(); }
};

struct Stride {
  int number;
  Token in_trail;
  Span span;  // may be empty

  TERCET_DEVICE Stride(const Round& round, int index)
      : number(index),
        in_trail{index / round.piece_strides(), index % round.piece_strides() * kStride} {
    const Span piece = round.pieces[round.first + in_trail.batch].span;
    const int start = min(piece.start + in_trail.row, piece.end);
    span = {piece.batch, start, min(start + kStride, piece.end)};
  }

  [[nodiscard]] TERCET_DEVICE const float* residuals(const Trail& trail, int t, int head) const {
    return trail.residuals.at<float>({in_trail.batch, in_trail.row + t}, head);
  }
};

struct Shared {
  float write[kStride][kBlockColumns], dv[kStride][kBlockColumns], d_out[kStride][kBlockColumns];
  float factors[kStride];
  float by_key[kStride][kMaxKeyWidth];
};

// One key channel of a stride's tokens. Past their end it is zero.
using Channel = float[kStride];

TERCET_DEVICE int block_warps() { return static_cast<int>(blockDim.x) / kWarpThreads; }

TERCET_DEVICE float vector_norm_factor(const Inputs& p, const Vector& x) {
  float squares = 0;
  for (int i = lane_index(); i < p.key_width; i += kWarpThreads) squares += x[i] * x[i];
  return norm_factor(p, squares);
}

TERCET_DEVICE void load_normalized(const Inputs& p, const Rows& rows, float scale, Span span,
                                   int key_head, Shared& shared, Channel& channel) {
  for (int t = warp_index(); t < span.length(); t += block_warps()) {
    const float factor = vector_norm_factor(p, Vector(rows, p.dtype, span[t], key_head));
    if (lane_index() == 0) shared.factors[t] = scale * factor;
  }
  __syncthreads();
#pragma unroll
  for (int t = 0; t < kStride; ++t) {
    const bool real = t < span.length() && thread_index() < p.key_width;
    channel[t] =
        real ? shared.factors[t] * Vector(rows, p.dtype, span[t], key_head)[thread_index()] : 0;
  }
  __syncthreads();
}

// Copies every thread's channel to shared.by_key.
TERCET_DEVICE void spread(const Channel& channel, Shared& shared) {
  __syncthreads();
#pragma unroll
  for (int t = 0; t < kStride; ++t) shared.by_key[t][thread_index()] = channel[t];
  __syncthreads();
}

// Stores the gradient of `rows`, given that of their normalised and scaled form.
TERCET_DEVICE void store_unnormalized(const Inputs& p, const Rows& rows, const Rows& to,
                                      float scale, Span span, int key_head, Shared& shared,
                                      const Channel& gradient) {
  spread(gradient, shared);
  for (int t = warp_index(); t < span.length(); t += block_warps()) {
    const Vector x(rows, p.dtype, span[t], key_head), dx(to, p.dtype, span[t], key_head);
    const float* dy = shared.by_key[t];
    const float factor = vector_norm_factor(p, x);
    float along = 0;
    for (int i = lane_index(); i < p.key_width; i += kWarpThreads) along += factor * x[i] * dy[i];
    along = p.normalize ? sum_lanes(along) : 0;
    for (int i = lane_index(); i < p.key_width; i += kWarpThreads) {
      dx.set(i, scale * factor * (dy[i] - along * factor * x[i]));
    }
  }
}

// Returns this key's share of d_dt_bias and d_a_log.
TERCET_DEVICE float2 store_gate_gradient(const BackwardParams& p, Span span, int head,
                                         Shared& shared, const Channel& dg) {
  spread(dg, shared);
  const int key = thread_index();
  float2 sums = {0, 0};
  for (int t = 0; key < p.key_width && t < span.length(); ++t) {
    const GateValue gate(p, head, key, Vector(p.g, p.gate_dtype, span[t], head)[key]);
    float dz = shared.by_key[t][key];
    if (p.gate == Gate::kBounded) {
      dz *= gate.rate * gate.log_decay * sigmoid(-gate.rate * gate.z);
      sums.y += dz * gate.z;
    } else if (p.gate == Gate::kSoftplus) {
      sums.y += dz * gate.log_decay;
      dz *= -gate.rate * sigmoid(gate.z);
    }
    sums.x += dz;
    Vector(p.dg, p.gate_dtype, span[t], head).set(key, dz);
  }
  return sums;
}

TERCET_DEVICE void store_beta_gradient(const BackwardParams& p, const Round& round,
                                       const Stride& stride, int head) {
  for (int t = warp_index(); t < stride.span.length(); t += block_warps()) {
    const float* u = stride.residuals(round.forward, t, head);
    const float* y = stride.residuals(round.reverse, t, head);
    float sum = 0;
    for (int i = lane_index(); i < p.value_width; i += kWarpThreads) sum += u[i] * y[i];
    sum = sum_lanes(sum);
    const float raw = Vector(p.beta, p.beta_dtype, stride.span[t])[head];
    if (p.beta_limit != 0) sum *= p.beta_limit * sigmoid(raw) * sigmoid(-raw);
    if (lane_index() == 0) Vector(p.d_beta, p.beta_dtype, stride.span[t]).set(head, sum);
  }
}

TERCET_DEVICE void stage_columns(const BackwardParams& p, const Round& round, const Stride& stride,
                                 int head, int first_column, Shared& shared) {
  const int lane = lane_index(), column = first_column + lane;
  __syncthreads();  // the last columns have been read
  for (int t = warp_index(); t < kStride; t += block_warps()) {
    const bool real = t < stride.span.length() && column < p.value_width;
    const float beta = real ? load_beta(p, stride.span[t], head) : 0;
    shared.write[t][lane] = real ? beta * stride.residuals(round.forward, t, head)[column] : 0;
    shared.dv[t][lane] = real ? beta * stride.residuals(round.reverse, t, head)[column] : 0;
    shared.d_out[t][lane] = real ? Vector(p.d_out, p.dtype, stride.span[t], head)[column] : 0;
  }
  __syncthreads();
}

struct Row {
  Channel q, k, decay;
  Channel dq, dk, dg;

  // Adds the terms of one element of the state.
  TERCET_DEVICE void replay(float state, float d_state, const Shared& shared, int column) {
    Channel decayed;
#pragma unroll
    for (int t = 0; t < kStride; ++t) {
      decayed[t] = state * decay[t];
      state = decayed[t] + k[t] * shared.write[t][column];
      dq[t] += state * shared.d_out[t][column];
    }
#pragma unroll
    for (int t = kStride - 1; t >= 0; --t) {
      d_state += q[t] * shared.d_out[t][column];
      dk[t] += d_state * shared.write[t][column] - decayed[t] * shared.dv[t][column];
      d_state -= k[t] * shared.dv[t][column];
      dg[t] += d_state * decayed[t];
      d_state *= decay[t];
    }
  }
};

// A block takes one stride of one key head, with all of its value heads. A thread takes one key.
__global__ void __launch_bounds__(kMaxKeyWidth)
    row_gradients(const __grid_constant__ BackwardParams p, const __grid_constant__ Round round) {
  __shared__ Shared shared;
  const Stride stride(round, block_index() / p.key_heads);
  const Span span = stride.span;
  if (span.length() == 0) return;
  const int key_head = block_index() % p.key_heads, group = p.heads / p.key_heads;
  const int key = min(thread_index(), p.key_width - 1);

  Row row{};
  load_normalized(p, p.q, p.scale, span, key_head, shared, row.q);
  load_normalized(p, p.k, 1, span, key_head, shared, row.k);
  for (int head = key_head * group; head < (key_head + 1) * group; ++head) {
#pragma unroll
    for (int t = 0; t < kStride; ++t) {
      row.dg[t] = 0;
      row.decay[t] = 1;
      if (t >= span.length()) continue;
      row.decay[t] = GateValue(p, head, key, Vector(p.g, p.gate_dtype, span[t], head)[key]).decay();
    }
    for (int column = 0; column < p.value_width; ++column) {
      if (column % kBlockColumns == 0) stage_columns(p, round, stride, head, column, shared);
      row.replay(round.forward.states.at(stride.number, head, key, column),
                 round.reverse.states.at(stride.number, head, key, column), shared,
                 column % kBlockColumns);
    }
    store_beta_gradient(p, round, stride, head);
    const float2 sums = store_gate_gradient(p, span, head, shared, row.dg);
    if (round.parameter_sums && key == thread_index()) {
      round.parameter_sums[(int64_t{stride.number} * p.heads + head) * p.key_width + key] = sums;
    }
  }
  store_unnormalized(p, p.q, p.dq, p.scale, span, key_head, shared, row.dq);
  store_unnormalized(p, p.k, p.dk, 1, span, key_head, shared, row.dk);
}

// A block takes one head, and adds a round's strides in order to the rounds before it.
__global__ void __launch_bounds__(kMaxKeyWidth)
    parameter_gradients(const __grid_constant__ BackwardParams p,
                        const __grid_constant__ Round round) {
  __shared__ double rates[kMaxKeyWidth];
  const int head = block_index(), key = thread_index();
  const int64_t channel = int64_t{head} * p.key_width + key;
  double bias = 0, rate = 0;
  for (int piece = 0; piece < round.count; ++piece) {
    const int strides = ceil_div(round.pieces[round.first + piece].span.length(), kStride);
    for (int i = 0; i < strides; ++i) {
      const int64_t stride = piece * round.piece_strides() + i;
      const float2 sums = round.parameter_sums[stride * p.heads * p.key_width + channel];
      bias += sums.x;
      rate += sums.y;
    }
  }
  const auto add = [&](float& total, double sum) {
    total = static_cast<float>(round.first > 0 ? total + sum : sum);
  };
  if (p.d_dt_bias) add(p.d_dt_bias[channel], bias);
  rates[key] = rate;
  __syncthreads();
  if (key > 0 || !p.d_a_log) return;
  for (int i = 1; i < p.key_width; ++i) rate += rates[i];
  add(p.d_a_log[head], rate);
}

// Keys are adjacent, as the threads of row_gradients are.
States take_states(const Inputs& p, Launch& launch, int64_t count) {
  const int64_t size = int64_t{p.key_width} * p.value_width;
  return {launch.take<float>(count * p.heads * size), p.heads * size, size, 1, p.key_width};
}

Trail take_trail(const Inputs& p, Launch& launch, const Round& round) {
  const int64_t token = int64_t{p.heads} * p.value_width, piece = token * round.pieces.length;
  return {take_states(p, launch, round.strides()),
          {launch.take<float>(round.count * piece), piece, token, p.value_width}};
}

Round take_round(const Inputs& p, Launch& launch, const Pieces& pieces, int count) {
  Round round{pieces, 0, count};
  round.forward = take_trail(p, launch, round);
  round.reverse = take_trail(p, launch, round);
  if (p.a_log || p.dt_bias) {
    round.parameter_sums = launch.take<float2>(int64_t{round.strides()} * p.heads * p.key_width);
  }
  return round;
}

int pieces_per_round(const Inputs& p, const Pieces& pieces) {
  Launch probe({}, 0);
  take_round(p, probe, pieces, 1);
  const int64_t affordable = kRoundBytes / static_cast<int64_t>(probe.workspace_bytes());
  return std::max<int>(std::min<int64_t>({affordable, pieces.count(), kMaxRoundPieces}), 1);
}

}  // namespace

void backward_cuda(const BackwardParams& p, Launch& launch) {
  const int length = std::clamp(round_up(p.documents.tokens.length, kStride), kStride, kPiece);
  const Pieces pieces{p.documents, length};
  TokenSweep forward{.values = p.v,
                     .from = p.initial,
                     .pieces = pieces,
                     .cuts = take_states(p, launch, pieces.cuts())};
  TokenSweep reverse{.direction = TokenSweep::Direction::kReverse,
                     .values = p.d_out,
                     .from = p.d_final,
                     .pieces = pieces,
                     .cuts = take_states(p, launch, pieces.cuts())};
  const int capacity = pieces_per_round(p, pieces);
  Round round = take_round(p, launch, pieces, capacity);
  if (launch.planning()) return;

  if (pieces.cuts() > 0) {
    sweep(p, forward, launch);
    sweep(p, reverse, launch);
  }
  forward.trail = round.forward;
  reverse.trail = round.reverse;
  reverse.out = p.dv;
  reverse.to = p.d_initial;
  do {  // at least once, so that the parameters get a gradient
    round.count = std::min(capacity, pieces.count() - round.first);
    for (TokenSweep* job : {&forward, &reverse}) {
      job->first = round.first;
      job->count = round.count;
      sweep(p, *job, launch);
    }
    const Grid rows{int64_t{round.strides()} * p.key_heads, round_up(p.key_width, kWarpThreads)};
    enqueue(launch, row_gradients, rows, p, round);
    if (round.parameter_sums)
      enqueue(launch, parameter_gradients, {p.heads, p.key_width}, p, round);
    round.first += round.count;
  } while (round.first < pieces.count());

  clear_padding_gpu(p.documents, token_results(p), launch);
}

}  // namespace tercet::kda
