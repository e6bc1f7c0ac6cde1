// How a warp fills its stage: from the inputs, or from factors that an earlier launch prepared.
#pragma once

#include "kda/sm90/block.cuh"

namespace tercet::kda::sm90 {

inline constexpr int kStages = 8;

template <class T>
struct Stages {
  Stage<T> at[kStages];

  // Nothing else writes above the diagonal of P. The block's first 256 threads do this.
  TERCET_DEVICE void clear_scores() {
    const int row = gpu::thread_index() / kBlockTokens, column = gpu::thread_index() % kBlockTokens;
    if (row >= kBlockTokens) return;
    for (Stage<T>& stage : at) stage.scores.at[row][column] = T{};
  }
};

// Calls visit(token, index, address, live) for this lane's 16-byte pieces of a block's rows.
template <class Element, class Visit>
TERCET_DEVICE void for_each_piece(const Rows& rows, Span tokens, int head, Visit visit) {
  constexpr int kPerPiece = 16 / sizeof(Element), kRowPieces = kWidth / kPerPiece;
  constexpr int kPassRows = gpu::kWarpThreads / kRowPieces;
  const int lane = gpu::fresh_lane(), first = lane / kRowPieces, index = lane % kRowPieces;
  const int live = rows ? tokens.length() - first : 0;
  Element* address = rows.at<Element>(tokens[first], head) + index * kPerPiece;
#pragma unroll
  for (int token = 0; token < kBlockTokens; token += kPassRows) {
    visit(token | first, index, address, token < live);
    address += kPassRows * rows.row_stride;
  }
}

template <class T>
TERCET_DEVICE void load_tile(Stage<T>& stage, Tile tile, const Rows& rows, Span tokens, int head) {
  for_each_piece<T>(rows, tokens, head, [&](int token, int index, const T* from, bool live) {
    gpu::cp_async(gpu::shared_address(&stage.octet(tile, token, index)), from, live ? 16 : 0);
  });
}

// A lane takes four channels of every token.
template <class T>
TERCET_DEVICE void find_decays(const Inputs& p, const HeadGate& gate, const Quartet& shifts,
                               int live, Stage<T>& stage) {
  constexpr int kAtOnce = 8;
  const int lane = gpu::fresh_lane();
#pragma unroll 1
  for (int first = 0; first < kBlockTokens; first += kAtOnce) {
    Quartet g[kAtOnce];
    if (p.gate_dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        g[i] = gpu::load_floats<4>(stage.decays[first + i] + 4 * lane);
    } else {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        g[i] = gpu::widen<T, 4>(
            reinterpret_cast<uint2*>(&stage.octet(kEndKeys, first | i, lane / 2))[lane % 2]);
      }
    }
    gate.decays(g, shifts, live - first);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) gpu::store_floats(stage.decays[first + i] + 4 * lane, g[i]);
  }
}

// Prepares blocks of one head from the inputs.
template <class T, Mode kMode>
class Preparer {
 public:
  TERCET_DEVICE Preparer(const Inputs& p, int head)
      : p_(p),
        head_(head),
        key_head_(p.key_head(head)),
        gate_(p, head),
        shifts_(gate_.shifts<4>(p, head, 4 * gpu::lane_index())) {}

  // It also waits for the copies that the warp has started before.
  TERCET_DEVICE void fill(Stage<T>& stage, Span tokens) const {
    if (p_.gate_dtype == DType::kFloat32) {
      for_each_piece<float>(p_.g, tokens, head_,
                            [&](int token, int index, const float* from, bool live) {
                              gpu::cp_async(gpu::shared_address(stage.decays[token] + 4 * index),
                                            from, live ? 16 : 0);
                            });
    } else {
      load_tile(stage, kEndKeys, p_.g, tokens, head_);
    }
    load_tile(stage, kKeys, p_.k, tokens, key_head_);
    if (kMode != Mode::kForward) load_tile(stage, kQueries, p_.q, tokens, key_head_);
    gpu::cp_async_commit();
    const int lane = gpu::lane_index();
    const float beta = lane < tokens.length() ? raw_beta<T>(p_, tokens[lane], head_) : 0;
    if (lane < kBlockTokens) stage.beta[lane] = activate_beta(p_, beta);
    gpu::cp_async_wait<0>();
    __syncwarp();
    find_decays(p_, gate_, shifts_, tokens.length(), stage);
    __syncwarp();
    BlockFactors<T, kMode>::prepare(p_, stage);
  }

 private:
  const Inputs& p_;
  int head_, key_head_;
  HeadGate gate_;
  Quartet shifts_;
};

// A block's factors in memory, as they lie in a stage.
template <class T>
struct Record {
  static constexpr int kTileBytes = kValues * kBlockTokens * gpu::kPanelRowBytes;

  alignas(128) std::byte tiles[2][kTileBytes];
  SmallFactors<T> small[2];  // forwards, and in reverse

  static TERCET_DEVICE Record& of(const Inputs& p, std::byte* records, int block, int head) {
    static_assert(sizeof(Record) == kRecordBytes);
    return reinterpret_cast<Record*>(records)[int64_t{block} * p.heads + head];
  }

  // These call copy(piece in memory, piece in the stage) for this lane's 16-byte pieces.
  template <class Copy>
  TERCET_DEVICE void for_tiles(Stage<T>& stage, Copy copy) {
    for_bytes<kTileBytes>(tiles[0], &stage.tiles[0], copy);
    for_bytes<kTileBytes>(tiles[1], &stage.tiles[1], copy);
  }

  template <class Copy>
  TERCET_DEVICE void for_small(bool reverse, SmallFactors<T>& staged, Copy copy) {
    for_bytes<sizeof(staged)>(&small[int{reverse}], &staged, copy);
  }

 private:
  template <int kBytes, class Copy>
  static TERCET_DEVICE void for_bytes(void* stored, void* staged, Copy copy) {
    const int lane = gpu::fresh_lane();
#pragma unroll
    for (int first = 0; first < kBytes / 16; first += gpu::kWarpThreads) {
      const int i = first + lane;
      if (i < kBytes / 16) copy(static_cast<uint4*>(stored)[i], static_cast<uint4*>(staged)[i]);
    }
  }
};

}  // namespace tercet::kda::sm90
