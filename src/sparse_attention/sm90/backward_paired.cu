// The backward's block for two items of one query, which a cluster of two blocks takes together.
//
// Each block holds half of the latent channels, for all 128 heads. So it gathers half of each key,
// and adds half of dk, already summed over both items. In return, a block has only a part of each
// logit and of each d_out v^T. It sends the parts for the other item to its partner, completes
// those of its own, and sends the resulting p and ds as well:
//
//   left       q k^T, the other item's part first; p          dq of the other item
//   right      d_out v^T likewise; ds                         dq of its own item
//
// The RoPE channels stay with their item. Shared memory holds q (72 KiB), d_out (64), a key tile
// (40), p (16), ds (16) and an inbox for the parts (16), which the two warpgroups use in turn.
// Without RoPE channels there is room for an inbox each.
#include "cuda/pair.cuh"
#include "sparse_attention/sm90/backward.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

constexpr int kHalfPanels = kLatentPanels / 2;

enum Side : uint8_t { kOwn, kOther };

// Carries an accumulator to the same warpgroup of the partner.
struct Inbox {
  static constexpr int kPieces = 8;

  float4 pieces[kPieces][kWarpgroupThreads];

  TERCET_DEVICE void send(const Accumulator<64>& x, Barrier& full) {
    const uint32_t to = in_partner(&pieces[0][fresh_thread() % kWarpgroupThreads]);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      gpu::send(to + i * sizeof pieces[0], {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]},
                full);
    }
  }

  TERCET_DEVICE void add_to(Accumulator<64>& x, Barrier& full, int phase) const {
    arrive_expecting(full, kPieces * sizeof(float4));
    full.wait(phase);
    const int thread = fresh_thread() % kWarpgroupThreads;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const float4 piece = pieces[i][thread];
      x[4 * i] += piece.x;
      x[4 * i + 1] += piece.y;
      x[4 * i + 2] += piece.z;
      x[4 * i + 3] += piece.w;
    }
  }
};

// Each warp sends the rows that it has written and fenced.
TERCET_DEVICE void send_own(Panel (&panels)[2], Barrier& full) {
  constexpr int kWarpBytes = kPanelBytes / 4;
  __syncwarp();
  const int thread = fresh_thread(), offset = uniform(thread / kWarpThreads % 4 * kWarpBytes);
  if (thread % kWarpThreads == 0) {
    send_bulk(in_partner(&panels[kOther]) + offset, panels[kOwn].bytes + offset, kWarpBytes, full);
  }
  __syncwarp();
}

template <class T, bool kRope>
struct Paired : Schedule {
  using Element = T;
  static constexpr bool kHasRope = kRope;
  static constexpr int kBlocks = 2;
  static constexpr int kPanels = kHalfPanels + kRope;

  Barrier logits_full;   // the inbox holds the partner's part of the logits
  Barrier logits_taken;  // the partner has read ours, if they share their inbox with d_p
  Barrier d_p_full;      // the inbox holds the partner's part of d_out v^T
  Barrier other_full;    // the other item's p and ds are here, so the partner has read all parts

  Panel own_q[kPanels], other_q[kHalfPanels];
  Panel d_out[2][kHalfPanels];
  Panel kv[kPanels];
  Panel p[2], ds[2];
  Inbox inboxes[kRope ? 1 : 2];

  static TERCET_DEVICE int first_channel() { return rank_in_pair() * kHalfWidth; }

  TERCET_DEVICE void open() {
    if (thread_index() == 0) {
      init(2);
      logits_full.init(kWarpgroupThreads);
      logits_taken.init(kWarpgroupThreads);
      d_p_full.init(kWarpgroupThreads);
      other_full.init(kWarpgroupThreads);
    }
    __syncwarp();
    sync_with_partner();
  }

  TERCET_DEVICE void load_heads(const BackwardParams& params, const Item& item) {
    const int own = item.first_head + Copy::row(), other = own ^ kPanelSide;
    const auto row = [&](const Rows& rows, int head, int channel = first_channel()) {
      return head_row<const T>(rows, item.query, head, params.heads, channel);
    };
    Copy::copy<kHalfPanels>(other_q, row(params.q.latent, other));
    Copy::copy<kHalfPanels>(d_out[kOther], row(params.d_out, other));
    Copy::copy<kHalfPanels>(own_q, row(params.q.latent, own));
    Copy::copy<kHalfPanels>(d_out[kOwn], row(params.d_out, own));
    if constexpr (kRope) Copy::copy<1>(own_q + kHalfPanels, row(params.q.rope, own, 0));
  }

  template <int kCount>
  static TERCET_DEVICE void start_by_keys(Accumulator<64>& x, const Panel (&rows)[kCount],
                                          Operand<false> keys) {
    begin();
    multiply<T, Into::kReplace>(x, across(rows[0]), keys);
#pragma unroll
    for (int i = 1; i < kCount; ++i) multiply<T>(x, across(rows[0]) + i, keys + i);
    wgmma_commit();
  }

  // The same keys, for a second product. The descriptor differs in the distance between panels,
  // which a product across rows ignores, or ptxas would hold all 16 of the first's and spill.
  [[nodiscard]] TERCET_DEVICE Operand<false> keys_again() const {
    return {across(kv[0]).descriptor + (1U << 16)};
  }

  TERCET_DEVICE void write_p(Accumulator<64>& s, float scale, int phase) {
    start_by_keys(s, other_q, across(kv[0]));
    await(s);
    inboxes[0].send(s, logits_full);
    start_by_keys(s, own_q, keys_again());
    await(s);
    inboxes[0].add_to(s, logits_full, phase);
    to_exponents(s, scale, heads, live);
    if constexpr (kRope) {
      fence_before_partner();
      arrive_at_partner(logits_taken);
    }
    exponentiate(s);
    ds_empty.wait(phase - 1);
    sm90::write_p<T>(s, p[kOwn]);
    ds_full.arrive();
    send_own(p, other_full);
    arrive_expecting(other_full, 2 * kPanelBytes / kWarpgroupThreads);
  }

  TERCET_DEVICE void write_ds(float scale, int phase) {
    Accumulator<64> d;
    start_by_keys(d, d_out[kOther], across(kv[0]));
    await(d);
    Inbox& inbox = inboxes[kRope ? 0 : 1];
    if constexpr (kRope) logits_taken.wait(phase);
    inbox.send(d, d_p_full);
    start_by_keys(d, d_out[kOwn], keys_again());
    await(d);
    inbox.add_to(d, d_p_full, phase);
    sm90::write_ds<T>(d, scale, heads, p[kOwn], ds[kOwn]);
    ds_full.arrive();
    send_own(ds, other_full);
  }

  static TERCET_DEVICE int side_of(int half) { return half == 0 ? kOther : kOwn; }

  TERCET_DEVICE void start_dq(QueryGradient& dq, int half, int phase) {
    if (half == 0) other_full.wait(phase);
    begin();
    multiply<T>(dq.latent, across(ds[side_of(half)]), down(kv[0]));
    if constexpr (kRope) {
      multiply<T>(dq.rope, across(ds[kOwn]), down(kv[kHalfPanels], half * kHalfRopeWidth));
    }
    wgmma_commit();
  }

  static TERCET_DEVICE void store(const QueryGradient& dq, const BackwardParams& p,
                                  const Item& item, int half) {
    const auto& [index, query, first_head] = item;
    store_heads<T>(dq.latent, p.d_q.latent, query, first_head ^ side_of(half) * kPanelSide, p.heads,
                   first_channel());
    if constexpr (kRope) {
      store_heads<T>(dq.rope, p.d_q.rope, query, first_head, p.heads, half * kHalfRopeWidth);
    }
  }

  TERCET_DEVICE void wait_for_ds(int phase) {
    ds_full.wait(phase);
    other_full.wait(phase);
  }

  TERCET_DEVICE void release_ds() {
    ds_empty.arrive();
    arrive_at_partner(ds_empty);
  }

  static TERCET_DEVICE int column(int panel) {
    return panel == kHalfPanels ? kLatentWidth : first_channel() + panel * kPanelSide;
  }

  template <bool kOfRope>
  TERCET_DEVICE void start_dk(Accumulator<64>& dk, int panel) const {
    begin();
    multiply<T, Into::kReplace>(dk, down(ds[kOwn]), down(own_q[0]) + panel);
    if constexpr (!kOfRope) {
      multiply<T>(dk, down(p[kOwn]), down(d_out[kOwn][0]) + panel);
      multiply<T>(dk, down(ds[kOther]), down(other_q[0]) + panel);
      multiply<T>(dk, down(p[kOther]), down(d_out[kOther][0]) + panel);
    }
    wgmma_commit();
  }
};

}  // namespace

void start_paired_backward(const BackwardParams& p, const Job& job, const Launch& launch) {
  start_backward<Paired>(p, job, launch);
}

}  // namespace tercet::sparse_attention::sm90
