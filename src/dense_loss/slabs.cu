#include <algorithm>

#include "dense_loss/slabs.cuh"

namespace tercet::dense_loss {
namespace {

using namespace gpu;

constexpr int64_t kSlabBytes = int64_t{768} << 20;

__global__ void __launch_bounds__(kPassThreads) find_spans(Heads heads, Slab slab) {
  const auto strip = static_cast<int>(warp_in_grid());
  if (strip >= slab.strips) return;
  const Span span = tiles_of(heads, slab.query(strip * kSide), kSide);
  if (lane_index() != 0) return;
  slab.spans[strip] = {span.start / kTwoTiles * kTwoTiles, round_up(span.end, kTwoTiles)};
}

// A warp's row of the slab. Each lane takes four keys of every tile.
struct Row {
  struct alignas(16) Four {
    float at[4];
  };

  int index;
  Token query;
  Span keys;
  Span tiles;

  TERCET_DEVICE Row(const Heads& heads, const Slab& slab)
      : index(static_cast<int>(warp_in_grid())),
        query(slab.query(index)),
        keys(keys_of(heads, query)),
        tiles(slab.holds(index) ? slab.spans[index / kSide] : Span{}) {}

  template <class Visit>
  TERCET_DEVICE void for_each_four(Visit visit) const {
#pragma unroll 4
    for (int key = tiles.start + 4 * lane_index(); key < tiles.end; key += kSide) visit(key);
  }

  [[nodiscard]] TERCET_DEVICE Four load(const float* row, int key, float hidden) const {
    Four four = *reinterpret_cast<const Four*>(row + key);
#pragma unroll
    for (int i = 0; i < 4; ++i) four.at[i] = keys.holds(key + i) ? four.at[i] : hidden;
    return four;
  }

  [[nodiscard]] TERCET_DEVICE Softmax softmax(const float* scores) const {
    Softmax softmax;
    for_each_four([&](int key) {
      const Four x = load(scores, key, -kInfinity);
      softmax.raise(max_nan(max_nan(x.at[0], x.at[1]), max_nan(x.at[2], x.at[3])));
      for (const float score : x.at) softmax.add(score);
    });
    softmax.merge_lanes<kWarpThreads>();
    return softmax;
  }

  [[nodiscard]] TERCET_DEVICE float sum(const float* values) const {
    float sum = 0;
    for_each_four([&](int key) {
      const Four x = load(values, key, 0);
      sum += (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]);
    });
    return sum_lanes(sum);
  }
};

__global__ void __launch_bounds__(kPassThreads) find_statistics(StatisticsParams p, Slab slab) {
  const Row row(p.heads, slab);
  const Softmax softmax = row.softmax(slab.scores + slab.place(row.index, 0));
  if (lane_index() == 0) softmax.store(p, row.query, 0);
}

// Copies a row's weights, and records its peaks given the largest |dI|.
TERCET_DEVICE void prepare_gradients(const Heads& indexer, const Slab& slab, const Row& row,
                                     float peak) {
  float largest = 0;
  for (int head = lane_index(); head < slab.padded_heads; head += kWarpThreads) {
    const bool real = head < indexer.count && !row.keys.empty();
    const float weight = real ? indexer.constants.at<float>(row.query)[head] : 0;
    slab.weights[int64_t{row.index} * slab.padded_heads + head] = weight;
    largest = fmaxf(largest, fabsf(weight));
  }
  largest = max_lanes(largest);
  if (lane_index() == 0) slab.peaks[row.index] = {peak, peak * largest};
}

__global__ void __launch_bounds__(kPassThreads) compare(LossParams p, Slab slab) {
  const Row row(p.indexer, slab);
  float* __restrict__ scores = slab.scores + slab.place(row.index, 0);
  const float* __restrict__ target = slab.target + slab.place(row.index, 0);
  const bool live = !row.keys.empty();
  const Softmax softmax =
      live && p.index_lse ? Softmax{*p.index_lse.at<float>(row.query), 1} : row.softmax(scores);
  const float log_sum = logf(softmax.sum), sum = row.sum(target);
  const float mass = p.normalize && sum != 0 ? 1 : sum;
  const float d_mass = mass * (live && p.d_losses ? *p.d_losses.at<float>(row.query) : 1);

  float loss = 0, peak = 0;
  row.for_each_four([&](int key) {
    Row::Four x = row.load(scores, key, 0);
    const Row::Four probabilities = row.load(target, key, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float log_y = x.at[i] - softmax.top - log_sum;
      const float share = probabilities.at[i] == 0 ? 0 : probabilities.at[i] / sum;
      if (share != 0) loss += share * (logf(share) - log_y);
      x.at[i] = row.keys.holds(key + i) ? d_mass * (expf(log_y) - share) : 0;
      peak = fmaxf(peak, fabsf(x.at[i]));
    }
    if (p.differentiate) *reinterpret_cast<Row::Four*>(scores + key) = x;
  });
  loss = mass * sum_lanes(loss);
  if (lane_index() == 0 && row.query.row < p.indexer.queries.length) {
    *p.losses.at<float>(row.query) = loss;
  }
  if (p.differentiate) prepare_gradients(p.indexer, slab, row, max_lanes(peak));
}

__global__ void __launch_bounds__(kPassThreads) clear_keys(Rows d_k, Tokens keys, int width) {
  if (warp_in_grid() >= keys.count()) return;
  float* to = d_k.at<float>(keys[static_cast<int>(warp_in_grid())]);
  for (int i = lane_index(); i < width; i += kWarpThreads) to[i] = 0;
}

// One warp takes one key of the slab's batch rows.
__global__ void __launch_bounds__(kPassThreads) add_keys(Rows d_k, Tokens keys, Slab slab) {
  if (warp_in_grid() >= keys.count()) return;
  Token key = keys[static_cast<int>(warp_in_grid())];
  key.batch += slab.query(0).batch;
  const Span strips = slab.strips_of(key.batch);
  float4* to = nullptr;
  float4 sum{};
  for (int strip = strips.start; strip < strips.end; ++strip) {
    if (!slab.spans[strip].holds(key.row)) continue;
    const int64_t place = slab.place(strip * kSide + key.row % kSide, key.row / kSide * kSide);
    const float4 x = reinterpret_cast<const float4*>(slab.target + place)[lane_index()];
    sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    to = reinterpret_cast<float4*>(d_k.at<float>(key)) + lane_index();
  }
  if (to) *to = {to->x + sum.x, to->y + sum.y, to->z + sum.z, to->w + sum.w};
}

// Some of a call's queries, within one batch row, as a call of their own.
struct Piece {
  Token first;
  int length;

  template <class T>
  void skip(Rows& rows, int row) const {
    if (rows) rows.data = rows.at<T>({first.batch, row});
  }

  void cut(Heads& heads) const {
    heads.queries = {1, length};
    with_float_type(heads.dtype, [&]<class T>() {
      for (Rows* rows : {&heads.q.latent, &heads.q.rope}) skip<T>(*rows, first.row);
      for (Rows* rows : {&heads.k.latent, &heads.k.rope}) skip<T>(*rows, 0);
    });
    skip<float>(heads.constants, first.row);
    skip<int32_t>(heads.selection.start, first.row);
    skip<int32_t>(heads.selection.end, first.row);
  }

  void cut(StatisticsParams& p) const {
    cut(p.heads);
    for (Rows* rows : {&p.max, &p.sum}) skip<float>(*rows, first.row);
  }

  void cut(LossParams& p) const {
    cut(p.indexer);
    cut(p.teacher);
    for (Rows* rows : {&p.index_lse, &p.d_losses, &p.losses, &p.d_q, &p.d_weights}) {
      skip<float>(*rows, first.row);
    }
    skip<float>(p.d_k, 0);
  }
};

const Heads& indexer_of(const StatisticsParams& p) { return p.heads; }
const Heads& indexer_of(const LossParams& p) { return p.indexer; }

class Slabs {
 public:
  Slabs(const Heads& indexer, bool with_target, bool with_gates, Launch& launch) {
    Slab& slab = largest_;
    slab.pitch = round_up(indexer.selection.keys, kTwoTiles);
    slab.padded_heads = round_up(indexer.count, kGroupHeads);
    const int64_t row_gates = with_gates ? int64_t{slab.pitch} / kSide * slab.padded_heads : 0;
    const int64_t row_floats = int64_t{slab.pitch} * (with_target ? 2 : 1) + slab.padded_heads + 2;
    const int64_t row_bytes =
        row_floats * int64_t{sizeof(float)} + row_gates * int64_t{sizeof(uint4)};
    const int64_t affordable = std::max<int64_t>(kSlabBytes / row_bytes, 1);
    const int all = indexer.queries.batch * ceil_div(indexer.queries.length, kSide);
    const int needed = all == 1 ? indexer.queries.length : kSide;
    slab.height = static_cast<int>(std::min<int64_t>(affordable, needed));
    slab.strips = static_cast<int>(std::min<int64_t>(affordable / slab.height, all));

    const int64_t rows = int64_t{slab.strips} * slab.height;
    slab.spans = launch.take<Span>(slab.strips);
    slab.scores = launch.take<float>(rows * slab.pitch);
    if (!with_target) return;
    slab.target = launch.take<float>(rows * slab.pitch);
    slab.weights = launch.take<float>(int64_t{slab.rows()} * slab.padded_heads);
    slab.peaks = launch.take<float2>(slab.rows());
    if (with_gates) slab.gates = launch.take<uint4>(rows * row_gates);
  }

  // Calls body(parameters, slab) for each slab.
  template <class Params, class Body>
  void for_each(const Params& p, const Launch& launch, Body body) const {
    const int height = largest_.height;
    if (height == kSide) return walk(p, launch, body);
    const Tokens queries = indexer_of(p).queries;
    for (int batch = 0; batch < queries.batch; ++batch) {
      for (int row = 0; row < queries.length; row += height) {
        Params part = p;
        Piece{{batch, row}, std::min(queries.length - row, height)}.cut(part);
        walk(part, launch, body);
      }
    }
  }

 private:
  template <class Params, class Body>
  void walk(const Params& p, const Launch& launch, Body body) const {
    const Heads& indexer = indexer_of(p);
    Slab slab = largest_;
    slab.strips_per_batch = ceil_div(indexer.queries.length, kSide);
    const int all = indexer.queries.batch * slab.strips_per_batch;
    for (; slab.first_strip < all; slab.first_strip += slab.strips) {
      slab.strips = std::min(slab.strips, all - slab.first_strip);
      enqueue(launch, find_spans, warp_each(slab.strips), indexer, slab);
      body(p, slab);
    }
  }

  Slab largest_{};
};

}  // namespace

void run_index_statistics(const StatisticsParams& p, Launch& launch, SumHeads sum_heads) {
  const Slabs slabs(p.heads, false, false, launch);
  if (launch.planning()) return;
  slabs.for_each(p, launch, [&](const StatisticsParams& part, const Slab& slab) {
    sum_heads(part.heads, nullptr, slab, launch);
    enqueue(launch, find_statistics, warp_each(slab.rows()), part, slab);
  });
}

void run_loss(const LossParams& p, Launch& launch, SumHeads sum_heads, Gates gates,
              const Differentiate& differentiate) {
  const Slabs slabs(p.indexer, true, p.differentiate && gates == Gates::kKept, launch);
  if (launch.planning()) return;
  if (p.differentiate) {
    const Tokens keys{p.indexer.queries.batch, p.indexer.selection.keys};
    enqueue(launch, clear_keys, warp_each(keys.count()), p.d_k, keys, p.indexer.widths.latent);
  }
  slabs.for_each(p, launch, [&](const LossParams& part, const Slab& slab) {
    sum_heads(part.indexer, &part.teacher, slab, launch);
    enqueue(launch, compare, warp_each(slab.rows()), part, slab);
    if (p.differentiate) differentiate(part, slab);
  });
}

void add_key_tiles(const LossParams& p, const Slab& slab, const Launch& launch) {
  const Tokens keys{slab.batches(), p.indexer.selection.keys};
  enqueue(launch, add_keys, warp_each(keys.count()), p.d_k, keys, slab);
}

}  // namespace tercet::dense_loss
