// One tile of the backward, as the left and right warpgroups of a query-major kernel compute it:
//
//   p = exp(scale q k^T - lse)      ds = scale p (d_out v^T - delta)
#pragma once

#include "sparse_attention/sm90/items.cuh"

namespace tercet::sparse_attention::sm90 {

// Barriers between the left and right warpgroups, and one within the left.
enum NamedBarrier : uint8_t { kPWritten = 1, kKeysRead, kSumsWritten };

// Both of them load.
using Copy = Gather<8>;

template <bool kRope>
struct TilePanels {
  static constexpr int kPanels = kLatentPanels + kRope;

  Panel q[kPanels];
  Panel d_out[kLatentPanels];
  Panel kv[kPanels];
  Panel p, ds;
};

struct HeadStatistics {
  float lse_log2[kPanelSide];
  float delta[kPanelSide];

  // A head past the last has zeros for q and d_out and an infinite lse, and so adds nothing.
  static TERCET_DEVICE float lse_of(const BackwardParams& p, Token query, int head) {
    return head < p.heads ? p.lse.at<float>(query)[head] : kInfinity;
  }

  // Also keeps delta for the sinks' gradient.
  TERCET_DEVICE void set(int row, float lse, float found, const BackwardParams& p, float* deltas,
                         const Item& item) {
    lse_log2[row] = lse * kLog2E;
    delta[row] = found;
    if (const int head = item.first_head + row; head < p.heads)
      deltas[item.index * p.heads + head] = found;
  }
};

template <class T, bool kRope>
TERCET_DEVICE void load_heads(const BackwardParams& p, const Item& item,
                              TilePanels<kRope>& panels) {
  const auto of_head = [&](const Rows& rows) {
    return head_row<const T>(rows, item.query, item.first_head + Copy::row(), p.heads);
  };
  Copy::copy_split<kRope>(panels.q, of_head(p.q.latent), of_head(p.q.rope));
  Copy::copy<kLatentPanels>(panels.d_out, of_head(p.d_out));
}

// A barrier for loads takes two arrivals from each thread: for its copies, and for its stores.
TERCET_DEVICE void announce_loads(Barrier& full) {
  full.arrive_after_copies();
  full.arrive();
}

// From q k^T to log2 p.
TERCET_DEVICE void to_exponents(Accumulator<64>& s, float scale, const HeadStatistics& heads,
                                const uint64_t& live) {
  const float lse[2] = {heads.lse_log2[accumulator_row(0)], heads.lse_log2[accumulator_row(2)]};
#pragma unroll
  for (int i = 0; i < 32; ++i) s[i] = s[i] * (scale * kLog2E) - lse[own_row(i)];
  fill_dead_columns(s, live, -kInfinity);
}

TERCET_DEVICE void exponentiate(Accumulator<64>& s) {
#pragma unroll
  for (float& x : s) x = ex2(x);
}

template <class T, bool kRope>
TERCET_DEVICE void find_p(Accumulator<64>& s, float scale, const HeadStatistics& heads,
                          const uint64_t& live, TilePanels<kRope>& panels) {
  const auto q = across(panels.q[0]), k = across(panels.kv[0]);
  begin();
  multiply<T, Into::kReplace>(s, q, k);
#pragma unroll
  for (int i = 1; i < TilePanels<kRope>::kPanels; ++i) multiply<T>(s, q + i, k + i);
  finish(s);
  to_exponents(s, scale, heads, live);
  exponentiate(s);
}

template <class T>
TERCET_DEVICE void write_p(const Accumulator<64>& p, Panel& to) {
  RegisterPanel::round<T>(p).store(to);
  fence_proxy_async();
  pair_arrive(kPWritten);
}

// From d = d_out v^T, and the p that the left warpgroup writes.
template <class T>
TERCET_DEVICE void write_ds(Accumulator<64>& d, float scale, const HeadStatistics& heads,
                            const Panel& p_panel, Panel& to) {
  const float delta[2] = {heads.delta[accumulator_row(0)], heads.delta[accumulator_row(2)]};
#pragma unroll
  for (int i = 0; i < 32; ++i) d[i] = scale * (d[i] - delta[own_row(i)]);
  pair_sync(kPWritten);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    Fragment f = ldmatrix(RegisterPanel::address(p_panel, step));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 p = unpack<T>(f.pairs[i]);
      f.pairs[i] = pack<T>(p.x * d[8 * step + 2 * i], p.y * d[8 * step + 2 * i + 1]);
    }
    stmatrix(RegisterPanel::address(to, step), f);
  }
  fence_proxy_async();
}

template <class T, bool kRope>
TERCET_DEVICE void write_ds(float scale, const HeadStatistics& heads, TilePanels<kRope>& panels) {
  const auto d_out = across(panels.d_out[0]), v = across(panels.kv[0]);
  Accumulator<64> d;
  begin();
  multiply<T, Into::kReplace>(d, d_out, v);
#pragma unroll
  for (int i = 1; i < kLatentPanels; ++i) multiply<T>(d, d_out + i, v + i);
  finish(d);
  write_ds<T>(d, scale, heads, panels.p, panels.ds);
}

}  // namespace tercet::sparse_attention::sm90
