// The backward's entry point, and its block that takes an item alone.
//
// Shared memory holds q (72 KiB), d_out (64), a key tile (72), p (8) and ds (8). The left and right
// warpgroups each keep half of dq's channels.
#include "sparse_attention/sm90/backward.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

template <class T, bool kRope>
struct Single : TilePanels<kRope>, Schedule {
  using Element = T;
  static constexpr bool kHasRope = kRope;
  static constexpr int kBlocks = 1;

  TERCET_DEVICE void open() {
    if (thread_index() == 0) init(1);
    __syncthreads();
  }

  TERCET_DEVICE void load_heads(const BackwardParams& p, const Item& item) {
    sm90::load_heads<T, kRope>(p, item, *this);
  }

  TERCET_DEVICE void write_p(Accumulator<64>& s, float scale, int phase) {
    find_p<T, kRope>(s, scale, heads, live, *this);
    ds_empty.wait(phase - 1);
    sm90::write_p<T>(s, this->p);
    ds_full.arrive();
  }

  TERCET_DEVICE void write_ds(float scale, int /*phase*/) {
    sm90::write_ds<T, kRope>(scale, heads, *this);
    ds_full.arrive();
  }

  TERCET_DEVICE void start_dq(QueryGradient& dq, int half, int /*phase*/) {
    const auto ds = across(this->ds);
    begin();
    multiply<T>(dq.latent, ds, down(this->kv[half * kLatentPanels / 2]));
    if constexpr (kRope) {
      multiply<T>(dq.rope, ds, down(this->kv[kLatentPanels], half * kHalfRopeWidth));
    }
    wgmma_commit();
  }

  static TERCET_DEVICE void store(const QueryGradient& dq, const BackwardParams& p,
                                  const Item& item, int half) {
    const auto& [index, query, first_head] = item;
    store_heads<T>(dq.latent, p.d_q.latent, query, first_head, p.heads, half * kHalfWidth);
    if constexpr (kRope) {
      store_heads<T>(dq.rope, p.d_q.rope, query, first_head, p.heads, half * kHalfRopeWidth);
    }
  }

  TERCET_DEVICE void wait_for_ds(int phase) { ds_full.wait(phase); }
  TERCET_DEVICE void release_ds() { ds_empty.arrive(); }
  static TERCET_DEVICE int column(int panel) { return panel * kPanelSide; }

  template <bool kOfRope>
  TERCET_DEVICE void start_dk(Accumulator<64>& dk, int panel) const {
    begin();
    multiply<T, Into::kReplace>(dk, down(this->ds), down(this->q[0]) + panel);
    if constexpr (!kOfRope) multiply<T>(dk, down(this->p), down(this->d_out[0]) + panel);
    wgmma_commit();
  }
};

void start(const BackwardParams& p, const Job& job, const Launch& launch) {
  job.sweep.reset(launch);
  if (job.paired) {
    start_paired_backward(p, job, launch);
  } else {
    start_backward<Single>(p, job, launch);
  }
}

void differentiate(const BackwardParams& p, Launch& launch) {
  Job job(p, launch);
  const BackwardScratch& scratch = job.scratch;
  const bool samples = job.records.tiles < 0 && NarrowScratch::suits(p, launch);
  const auto narrow = samples ? NarrowScratch::take(job.scratch, launch) : NarrowScratch{};
  if (launch.planning()) return;

  scratch.prepare(p, launch);
  differentiate_ranges(p, scratch, job.records, launch);
  if (samples) {
    job.share = Share::of(Share::kSample, p.queries);
    start(p, job, launch);
    narrow.choose_units(p, scratch, launch);
    job.share = Share::of(Share::kOthers, p.queries);
    job.narrow = narrow;
    start(p, job, launch);
    narrow.add_to_wide(scratch, launch);
  } else if (!job.records.hold({{p.sets[0].selection.keys, p.sets[1].selection.keys}})) {
    start(p, job, launch);
  }
  scratch.finish(p, launch);
}

}  // namespace
}  // namespace tercet::sparse_attention::sm90

void tercet::sparse_attention::backward_sm90(const BackwardParams& p, Launch& launch) {
  sm90::differentiate(p, launch);
}
