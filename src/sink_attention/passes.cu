#include "cuda/elementwise.cuh"
#include "sink_attention/passes.cuh"

namespace tercet::sink_attention {
namespace {

using namespace gpu;

// Eight lanes share a head of a query, and each takes one draw's sinks at a time.
constexpr int kHeadLanes = 8;
constexpr int kStepSinks = kHeadLanes * kDrawSinks;

struct Head {
  bool real;  // lanes past the last head repeat it, so that they can take part in shuffles
  Token query;
  int head;

  static Grid grid(Tokens queries, int heads) {
    return {ceil_div<int64_t>(int64_t{queries.count()} * heads * kHeadLanes, kPassThreads),
            kPassThreads};
  }

  TERCET_DEVICE Head(Tokens queries, int heads) {
    const int64_t wanted = (int64_t{block_index()} * kPassThreads + thread_index()) / kHeadLanes;
    const int count = queries.count() * heads;
    real = wanted < count;
    const int index = real ? static_cast<int>(wanted) : count - 1;
    query = queries[index / heads];
    head = index % heads;
  }

  [[nodiscard]] TERCET_DEVICE bool leads() const { return real && first_sink() == 0; }
  static TERCET_DEVICE int first_sink() { return lane_index() % kHeadLanes * kDrawSinks; }
};

using Quad = Floats<kDrawSinks>;

TERCET_DEVICE Quad load_quad(const Rows& vectors, const Head& own, int first_sink) {
  return load_floats<kDrawSinks>(vectors.at<const float>(own.query, own.head) + first_sink);
}

template <class T>
TERCET_DEVICE void store_quad(const Rows& vectors, const Head& own, int first_sink, const Quad& x) {
  T* to = vectors.at<T>(own.query, own.head) + first_sink;
  if constexpr (std::is_same_v<T, float>) {
    store_floats(to, x);
  } else {
    __stcg(reinterpret_cast<uint2*>(to), uint2{pack<T>(x[0], x[1]), pack<T>(x[2], x[3])});
  }
}

template <class T>
__global__ void __launch_bounds__(kPassThreads) clear_further(ForwardParams p) {
  const Head own(p.queries, p.heads);
  if (!own.real) return;
  for (int i = p.written_dim + lane_index() % kHeadLanes; i < p.value_dim; i += kHeadLanes) {
    p.out.at<T>(own.query, own.head)[i] = T{};
    if (p.residual) p.residual.at<T>(own.query, own.head)[i] = T{};
  }
}

template <class T>
__global__ void __launch_bounds__(kPassThreads)
    weigh_forward(ForwardParams p, Slab slab, ForwardScratch scratch) {
  const Head own(slab.queries, p.heads);
  const Token query = slab.outside(own.query);
  const bool live = p.sees_sinks(query);
  float* const lse = p.lse.at<float>(query) + own.head;
  float merged_lse = own.leads() ? *lse : 0;
  const auto logit = [&](const Quad& dots, int first, int i) {
    return live && first + i < p.sinks ? p.scale * dots[i] : -kInfinity;
  };

  float max = -kInfinity;
#pragma unroll 4
  for (int first = Head::first_sink(); first < p.sinks; first += kStepSinks) {
    const Quad dots = load_quad(scratch.dots, own, first);
#pragma unroll
    for (int i = 0; i < kDrawSinks; ++i) max = max_nan(max, logit(dots, first, i));
  }
  max = max_lanes<kHeadLanes>(max);

  const float shift = live ? max : 0;
  float sum = 0;
  for (int first = Head::first_sink(); own.real && first < p.sinks; first += kStepSinks) {
    const Quad dots = load_quad(scratch.dots, own, first);
    const unsigned kept = p.kept(query, own.head, first);
    Quad weights;
#pragma unroll
    for (int i = 0; i < kDrawSinks; ++i) {
      const float weight = ex2((logit(dots, first, i) - shift) * kLog2E);
      sum += weight;
      weights[i] = kept >> i & 1 ? weight : 0;
    }
    store_quad<T>(scratch.weights, own, first, weights);
  }
  sum = sum_lanes<kHeadLanes>(sum);

  if (!own.leads()) return;
  *scratch.shares.at<Shares>(own.query, own.head) =
      live ? merge(merged_lse, max, sum, p.dropout) : Shares{};
  *lse = merged_lse;
}

template <class T>
__global__ void __launch_bounds__(kPassThreads)
    weigh_backward(BackwardParams p, Slab slab, BackwardScratch scratch) {
  const Head own(slab.queries, p.heads);
  if (!own.real) return;
  const Token query = slab.outside(own.query);
  const bool live = p.sees_sinks(query);
  const float lse = p.lse.at<float>(query)[own.head], delta = p.delta.at<float>(query)[own.head];
  if (own.leads() && own.head == 0) *scratch.picks.at<int>(own.query) = live ? query.row : -1;
  for (int first = Head::first_sink(); first < p.sinks; first += kStepSinks) {
    const Quad dots = load_quad(scratch.dots, own, first);
    const Quad value_dots = load_quad(scratch.value_dots, own, first);
    const unsigned kept = p.kept(query, own.head, first);
    Quad weights, d_dots;
#pragma unroll
    for (int i = 0; i < kDrawSinks; ++i) {
      const bool keeps = kept >> i & 1;
      const float r = ex2((p.scale * dots[i] - lse) * kLog2E);
      const float d_r = keeps ? p.dropout.factor * value_dots[i] : 0;
      weights[i] = live && keeps ? r : 0;
      d_dots[i] = live ? p.scale * r * (d_r - delta) : 0;
    }
    store_quad<T>(scratch.weights, own, first, weights);
    store_quad<T>(scratch.d_dots, own, first, d_dots);
  }
}

template <class T>
__global__ void __launch_bounds__(kPassThreads) find_deltas(DeltaParams p) {
  const Head own(p.queries, p.heads);
  const auto of_head = [&](const Rows& rows) { return rows.at<const T>(own.query, own.head); };
  float sum = 0;
  if (p.residual) {
    for_each_element<kHeadLanes>(
        p.value_dim, [&](float d, float out, float residual) { sum += d * (out + residual); },
        of_head(p.d_out), of_head(p.out), of_head(p.residual));
  } else {
    for_each_element<kHeadLanes>(
        p.value_dim, [&](float d, float out) { sum += d * out; }, of_head(p.d_out), of_head(p.out));
  }
  sum = sum_lanes<kHeadLanes>(sum);
  if (own.leads()) p.delta.at<float>(own.query)[own.head] = sum;
}

template <class T>
__global__ void __launch_bounds__(kPassThreads)
    add_parts(Inputs p, Sums sums, Rows gradient, float factor) {
  const int64_t index = int64_t{block_index()} * kPassThreads + thread_index();
  if (index >= sums.part_size) return;
  float total = 0;
#pragma unroll 8
  for (int part = 0; part < sums.parts; ++part) total += sums.data[part * sums.part_size + index];
  const int64_t row = index / sums.width;
  const auto group = static_cast<int>(row / p.sinks);
  const Token sink{group / p.sink_heads, static_cast<int>(row % p.sinks)};
  gradient.at<T>(sink, group % p.sink_heads)[index % sums.width] = static_cast<T>(factor * total);
}

}  // namespace

void clear_further_channels(const ForwardParams& p, const Launch& launch) {
  if (p.written_dim == p.value_dim) return;
  with_float_type(p.dtype, [&]<class T>() {
    enqueue(launch, clear_further<T>, Head::grid(p.queries, p.heads), p);
  });
}

void weigh(const ForwardParams& p, const Launch& launch, Slab slab, const ForwardScratch& scratch) {
  with_float_type(p.dtype, [&]<class T>() {
    enqueue(launch, weigh_forward<T>, Head::grid(slab.queries, p.heads), p, slab, scratch);
  });
}

void weigh(const BackwardParams& p, const Launch& launch, Slab slab,
           const BackwardScratch& scratch) {
  with_float_type(p.dtype, [&]<class T>() {
    enqueue(launch, weigh_backward<T>, Head::grid(slab.queries, p.heads), p, slab, scratch);
  });
}

void Sums::clear(const Launch& launch) const {
  check(cudaMemsetAsync(data, 0, parts * part_size * sizeof(float),
                        static_cast<cudaStream_t>(launch.stream())));
}

void Sums::round_into(const Inputs& p, const Launch& launch, const Rows& gradient,
                      float factor) const {
  const Grid grid{ceil_div<int64_t>(part_size, kPassThreads), kPassThreads};
  with_float_type(
      p.dtype, [&]<class T>() { enqueue(launch, add_parts<T>, grid, p, *this, gradient, factor); });
}

void delta_cuda(const DeltaParams& p, Launch& launch) {
  if (launch.planning()) return;
  with_float_type(p.dtype, [&]<class T>() {
    enqueue(launch, find_deltas<T>, Head::grid(p.queries, p.heads), p);
  });
}

}  // namespace tercet::sink_attention
