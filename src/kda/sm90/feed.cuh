// The warps that feed a sweep: they load blocks, prepare their factors, and write their results.
#pragma once

#include "kda/sm90/block.cuh"
#include "kda/sm90/job.cuh"

namespace tercet::kda::sm90 {

inline constexpr int kFeeders = 8;
inline constexpr int kCarrierThreads = 2 * gpu::kWarpgroupThreads;

// With more stages than warps, a warp's next stage is free before it has finished its present one.
inline constexpr int kStages = kFeeders + 3;

template <class T>
struct SweepStorage {
  Stage<T> stages[kStages];
  alignas(16) float shifts[kWidth];  // the gate's
  Share share;

  TERCET_DEVICE void init(const Inputs& p, const Share& own) {
    const int thread = gpu::thread_index(), head = own.head;
    if (thread == 0) share = own;
    if (thread < kStages) {
      stages[thread].full.init(2 * gpu::kWarpThreads);  // the factors, and the values
      stages[thread].empty.init(kCarrierThreads);
    }
    if (thread < kWidth) {
      shifts[thread] = HeadGate(p, a_log_of(p, head)).shift(bias_of(p, head, thread));
    }
    // Nothing else writes above the diagonal of P.
    const int row = thread / kBlockTokens, column = thread % kBlockTokens;
    if (row >= kBlockTokens) return;
    for (Stage<T>& stage : stages) stage.scores.at[row][column] = T{};
  }
};

template <class T, Mode kMode>
class Feeder {
 public:
  TERCET_DEVICE Feeder(const Inputs& p, const Job& job, SweepStorage<T>& shared)
      : p_(p), job_(job), shared_(shared) {}

  // The warp takes every eighth step. Each turn frees the stage of its next one, and loads that.
  TERCET_DEVICE void run() const {
    const HeadGate gate(p_, a_log_of(p_, job_.head));
    const int first = gpu::uniform(gpu::warp_index() % kFeeders);
    const int steps = gpu::uniform(job_.steps());
    uint32_t beta = first < steps ? load_inputs(first) : 0;
    int step = first;
#pragma unroll 1
    for (; step < steps; step += kFeeders) {
      Stage<T>& stage = stage_of(step);
      gpu::cp_async_wait<0>();
      __syncwarp();
      BlockFactors<T, kMode> block(p_, gate, shared_.shifts, activate_beta<T>(p_, beta),
                                   tokens(step).length(), stage);
      gpu::fence_proxy_async();
      __syncwarp();
      load(stage, kValues, job_.sweep.values, tokens(step), job_.head);
      stage.full.arrive_after_copies();
      release(step + kFeeders - kStages);
      if (step + kFeeders < steps) beta = load_inputs(step + kFeeders);
      gpu::cp_async_commit();
      block.solve();
      stage.full.arrive();
    }
    if (step + kFeeders - kStages < steps) release(step + kFeeders - kStages);
    gpu::cp_async_wait<0>();
  }

 private:
  [[nodiscard]] TERCET_DEVICE Stage<T>& stage_of(unsigned step) const {
    return shared_.stages[step % kStages];
  }
  [[nodiscard]] TERCET_DEVICE Span tokens(int step) const {
    return job_.tokens(step, kMode == Mode::kReverse);
  }

  // Calls visit(token, index, address, live) for this lane's pieces of kPiece bytes in a block.
  template <int kPiece, class Element, class Visit>
  static TERCET_DEVICE void for_each_piece(const Rows& rows, Span tokens, int head, Visit visit) {
    constexpr int kElements = kPiece / sizeof(Element);
    const int lane = gpu::fresh_lane(), first = lane / 8, index = lane % 8;
    const int live = rows ? tokens.length() - first : 0;
    Element* address = rows.at<Element>(tokens[first], head) + index * kElements;
#pragma unroll
    for (int token = 0; token < kBlockTokens; token += 4) {
      visit(token | first, index, address, token < live);
      visit(token | first, index | 8, address + 8 * kElements, token < live);
      address += 4 * rows.row_stride;
    }
  }

  static TERCET_DEVICE void copy(uint4& to, const void* from, bool live) {
    gpu::cp_async(gpu::shared_address(&to), from, live ? 16 : 0);
  }

  static TERCET_DEVICE void load(Stage<T>& stage, Tile tile, const Rows& rows, Span tokens,
                                 int head) {
    for_each_piece<16, T>(rows, tokens, head, [&](int token, int index, const T* from, bool live) {
      copy(stage.octet(tile, token, index), from, live);
    });
  }

  // Starts copying q, k and g, and returns the raw beta of the token that has the lane's number.
  [[nodiscard]] TERCET_DEVICE uint32_t load_inputs(int step) const {
    Stage<T>& stage = stage_of(step);
    const Span own = tokens(step);
    if (p_.gate_dtype == DType::kFloat32) {
      for_each_piece<32, float>(p_.g, own, job_.head,
                                [&](int token, int index, const float* from, bool live) {
                                  copy(stage.octet(kEndKeys, token, index), from, live);
                                  copy(stage.octet(kValues, token, index), from + 4, live);
                                });
    } else {
      load(stage, kEndKeys, p_.g, own, job_.head);
    }
    load(stage, kKeys, p_.k, own, job_.key_head);
    if (has_queries(kMode)) load(stage, kQueries, p_.q, own, job_.key_head);
    gpu::cp_async_commit();
    const int lane = gpu::fresh_lane();
    return lane < own.length() ? beta_bits(p_, own[lane], job_.head) : 0;
  }

  // Waits until the carriers have left a step's stage, and writes its results.
  TERCET_DEVICE void release(int step) const {
    if (step < 0) return;
    Stage<T>& stage = stage_of(step);
    stage.empty.wait(static_cast<unsigned>(step) / kStages);
    if (kMode == Mode::kTransition || job_.summarises()) return;
    const Span own = tokens(step);
    for_each_piece<16, T>(job_.sweep.results, own, job_.head,
                          [&](int token, int index, T* to, bool live) {
                            const uint4 bits = stage.octet(kValues, token, index);
                            if (live) *reinterpret_cast<uint4*>(to) = bits;
                          });
    const int lane = gpu::fresh_lane();
    if (kMode != Mode::kReverse || !job_.sweep.scales || lane >= own.length()) return;
    *job_.sweep.scales.template at<TokenScales>(own[lane], job_.head) = stage.scales[lane];
  }

  const Inputs& p_;
  const Job& job_;
  SweepStorage<T>& shared_;
};

}  // namespace tercet::kda::sm90
