// The fused kernels, as jobs for the schedule of tiles.cuh.
//
//   forward    z = q k^T;  w = keep exp(z - max);                  out <- out, w v
//   backward   z = q k^T;  y = d_out v^T;  w and dz, to scratch;   d_q += dz k
//
// Only w, dz and the results are rounded to 16 bits.
#include "sink_attention/sm90/tiles.cuh"

namespace tercet::sink_attention::sm90 {
namespace {

// A bit for each of a thread's logits.
struct Mask {
  uint32_t words[2];

  TERCET_DEVICE bool operator[](int i) const { return (words[i / 32] >> i % 32 & 1) != 0; }

  TERCET_DEVICE Mask operator&(Mask other) const {
    return {{words[0] & other.words[0], words[1] & other.words[1]}};
  }

  // Those of a sink that exists and a query that sees it.
  static TERCET_DEVICE Mask seen(const Inputs& p, const QueryTile& tile) {
    const auto of_row = [&](int row) {
      return tile.sees_sinks(p, row) ? 0x33333333U << 2 * row : 0;
    };
    const uint32_t rows = of_row(0) | of_row(1);
    Mask mask;
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const int left = p.sinks - fragment_column(fresh_lane(), 32 * word);
      const auto runs = [](int columns) {  // of 4 bits, one in every 8 columns
        return static_cast<uint32_t>((uint64_t{1} << 4 * clamped((columns + 7) / 8, 0, 8)) - 1);
      };
      mask.words[word] = rows & ((runs(left) & 0x55555555U) | (runs(left - 1) & 0xaaaaaaaaU));
    }
    return mask;
  }

  // Those that dropout keeps. Two lanes share a draw's sinks, so each draws for one of their rows.
  static TERCET_DEVICE Mask kept(const Inputs& p, const QueryTile& tile) {
    if (!p.dropout.seed) return {{~0U, ~0U}};
    const int lane = fresh_lane(), row = lane % 2;
    const Token query = tile.query(row);
    uint64_t drawn = 0;
#pragma unroll 4
    for (int run = 0; run < kFusedSinks / 8; ++run) {
      const int first_sink = 8 * run + lane / 2 % 2 * kDrawSinks;
      drawn |= uint64_t{p.kept(query, tile.head, first_sink)} << kDrawSinks * run;
    }
    constexpr uint64_t kFirstRow = 0x3333333333333333;
    const uint64_t other = __shfl_xor_sync(kAllLanes, drawn, 1);
    const uint64_t bits = row == 0 ? (drawn & kFirstRow) | (other & kFirstRow) << 2
                                   : (other >> 2 & kFirstRow) | (drawn & ~kFirstRow);
    return {{static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)}};
  }
};

struct Forward {
  ForwardParams p;
  Slab slab{0, p.queries};
  RowMap q[2] = {row_map(p, slab, p.q.latent, p.widths.latent),
                 row_map(p, slab, p.q.rope, p.widths.rope)};
  // The old values' maps are narrower, so that the further channels arrive as zeros.
  RowMap old_out = row_map(p, slab, p.out, p.written_dim);
  RowMap out = row_map(p, slab, p.out, p.value_dim);
  RowMap old_residual = row_map(p, slab, p.residual, p.written_dim);
  RowMap residual = row_map(p, slab, p.residual, p.value_dim);
  SinkMap keys = sink_map(p, p.keys, p.widths.total());
  SinkMap values = sink_map(p, p.values, p.value_dim);

  template <class Visit>
  TERCET_DEVICE void for_each_row_stage(Visit visit) const {
    for_each_step(p.widths, [&](const Step& step) { visit(&q[step.part], nullptr, step); });
    for_each_step({p.value_dim}, [&](const Step& step) {
      visit(&old_out, &out, step);
      if (p.residual) visit(&old_residual, &residual, step);
    });
  }

  template <class Visit>
  TERCET_DEVICE void for_each_sink_stage(Visit visit) const {
    for_each_step(p.widths, [&](const Step& step) { visit(keys, step); });
    for_each_step({p.value_dim}, [&](const Step& step) { visit(values, step); });
  }

  template <class T>
  TERCET_DEVICE void work(const QueryTile& tile, Worker<T>& worker) const {
    RegisterPanel weights[kSinkPanels];
    Shares shares[2];
    weigh(tile, worker, weights, shares);
    for_each_step({p.value_dim}, [&](const Step&) {
      Accumulator<64> x;
      worker.mix(x, weights);
      const auto blend = [&](auto old) {
#pragma unroll
        for (int i = 0; i < 32; ++i)
          x[i] = shares[own_row(i)].old * old(i) + shares[own_row(i)].sinks * x[i];
        return RegisterPanel::round<T>(x);
      };
      const RegisterPanel old = worker.rows();
      if (!p.residual) return worker.put(blend([&](int i) { return old.at<T>(i); }));

      const RegisterPanel lost = worker.next_rows();
      const RegisterPanel rounded = blend([&](int i) { return old.at<T>(i) + lost.at<T>(i); });
      worker.put(rounded);
#pragma unroll
      for (int i = 0; i < 32; ++i) x[i] -= rounded.at<T>(i);
      worker.put(RegisterPanel::round<T>(x));
    });
  }

  // Also updates lse.
  template <class T>
  TERCET_DEVICE void weigh(const QueryTile& tile, Worker<T>& worker,
                           RegisterPanel (&weights)[kSinkPanels], Shares (&shares)[2]) const {
    const auto lse_of = [&](int row) { return p.lse.at<float>(tile.query(row)) + tile.head; };
    float lse[] = {tile.has(0) ? *lse_of(0) : 0, tile.has(1) ? *lse_of(1) : 0};
    const Mask kept = Mask::kept(p, tile), seen = Mask::seen(p, tile);

    Logits z;
    worker.project(z, p.widths);
    float max[2] = {-kInfinity, -kInfinity}, sum[2] = {};
#pragma unroll
    for (int i = 0; i < kFusedSinks / 2; ++i) {
      z[i] = seen[i] ? p.scale * z[i] : -kInfinity;
      max[own_row(i)] = max_nan(max[own_row(i)], z[i]);
    }
#pragma unroll
    for (float& of_row : max) of_row = max_lanes<4>(of_row);
#pragma unroll
    for (int i = 0; i < kFusedSinks / 2; ++i) {
      const float weight = seen[i] ? ex2((z[i] - max[own_row(i)]) * kLog2E) : 0;
      sum[own_row(i)] += weight;
      z[i] = kept[i] ? weight : 0;
    }
    weights[0] = RegisterPanel::round<T>(z);
    weights[1] = RegisterPanel::round<T>(z + 32);

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = sum_lanes<4>(sum[row]);  // 0 only for a query that sees no sink
      if (total == 0) continue;
      shares[row] = merge(lse[row], max[row], total, p.dropout);
      if (lane_index() % 4 == 0) *lse_of(row) = lse[row];
    }
  }
};

struct Backward {
  BackwardParams p;
  Slab slab;
  Terms terms;
  RowMap q[2] = {row_map(p, slab, p.q.latent, p.widths.latent),
                 row_map(p, slab, p.q.rope, p.widths.rope)};
  RowMap d_q[2] = {row_map(p, slab, p.d_q.latent, p.widths.latent),
                   row_map(p, slab, p.d_q.rope, p.widths.rope)};
  RowMap d_out = row_map(p, slab, p.d_out, p.value_dim);
  RowMap weights{terms.weights, slab.queries, p.heads, round_up(p.sinks, 8)};
  RowMap d_dots{terms.d_dots, slab.queries, p.heads, round_up(p.sinks, 8)};
  SinkMap keys = sink_map(p, p.keys, p.widths.total());
  SinkMap values = sink_map(p, p.values, p.value_dim);

  template <class Visit>
  TERCET_DEVICE void for_each_row_stage(Visit visit) const {
    for_each_step(p.widths, [&](const Step& step) { visit(&q[step.part], nullptr, step); });
    for_each_step({kFusedSinks}, [&](const Step& step) { visit(nullptr, &weights, step); });
    for_each_step({p.value_dim}, [&](const Step& step) { visit(&d_out, nullptr, step); });
    for_each_step({kFusedSinks}, [&](const Step& step) { visit(nullptr, &d_dots, step); });
    for_each_step(p.widths,
                  [&](const Step& step) { visit(&d_q[step.part], &d_q[step.part], step); });
  }

  template <class Visit>
  TERCET_DEVICE void for_each_sink_stage(Visit visit) const {
    for_each_step(p.widths, [&](const Step& step) { visit(keys, step); });
    for_each_step({p.value_dim}, [&](const Step& step) { visit(values, step); });
    for_each_step(p.widths, [&](const Step& step) { visit(keys, step); });
  }

  template <class T>
  TERCET_DEVICE void work(const QueryTile& tile, Worker<T>& worker) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (tile.head != 0 || !tile.has(row) || lane_index() % 4 != 0) continue;
      *terms.picks.at<int>(tile.in_slab(row)) = tile.sees_sinks(p, row) ? tile.query(row).row : -1;
    }
    Logits r;
    weigh(tile, worker, r);

    const float delta[] = {statistic(p.delta, tile, 0), statistic(p.delta, tile, 1)};
    Logits y;
    worker.project(y, {p.value_dim});
#pragma unroll
    for (int i = 0; i < kFusedSinks / 2; ++i) {
      const float d_r = __float_as_int(r[i]) < 0 ? 0 : p.dropout.factor * y[i];
      y[i] = p.scale * fabsf(r[i]) * (d_r - delta[own_row(i)]);
    }
    RegisterPanel dz[] = {RegisterPanel::round<T>(y), RegisterPanel::round<T>(y + 32)};
    worker.put(dz[0]);
    worker.put(dz[1]);

    for_each_step(p.widths, [&](const Step&) {
      Accumulator<64> x;
      worker.mix(x, dz);
      const RegisterPanel old = worker.rows();
#pragma unroll
      for (int i = 0; i < 32; ++i) x[i] += old.at<T>(i);
      worker.put(RegisterPanel::round<T>(x));
    });
  }

  // Finds r = exp(z - lse), and writes the weights. There are no registers for a mask beside two
  // accumulators, so a negative sign in r marks the sinks whose values do not count.
  template <class T>
  TERCET_DEVICE void weigh(const QueryTile& tile, Worker<T>& worker, Logits& r) const {
    const float lse[] = {statistic(p.lse, tile, 0), statistic(p.lse, tile, 1)};
    const Mask seen = Mask::seen(p, tile), kept = Mask::kept(p, tile) & seen;
    worker.project(r, p.widths);
#pragma unroll
    for (int panel = 0; panel < kSinkPanels; ++panel) {
      Accumulator<64> w;
#pragma unroll
      for (int own = 0; own < 32; ++own) {
        const int i = 32 * panel + own;
        const float weight = seen[i] ? ex2((p.scale * r[i] - lse[own_row(i)]) * kLog2E) : 0;
        w[own] = kept[i] ? weight : 0;
        r[i] = kept[i] ? weight : -weight;
      }
      worker.put(RegisterPanel::round<T>(w));
    }
  }

  // Padding may hold NaN, and reads as 0.
  [[nodiscard]] TERCET_DEVICE float statistic(const Rows& rows, const QueryTile& tile,
                                              int row) const {
    return tile.sees_sinks(p, row) ? rows.at<float>(tile.query(row))[tile.head] : 0;
  }
};

}  // namespace

void merge_fused(const ForwardParams& p, const Launch& launch) { start(Forward{p}, launch); }

void differentiate_fused(const BackwardParams& p, const Launch& launch, Slab slab,
                         const Terms& terms) {
  start(Backward{p, slab, terms}, launch);
}

}  // namespace tercet::sink_attention::sm90
