#include "index_topk/cpu_screen.h"

#include <bit>
#include <cmath>
#include <limits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/levels.h"
#include "cpu/products.h"

namespace tercet::index_topk {
namespace {

using namespace cpu;

// With no more channels than this, a rounded row is shorter than the root of 2^31.
constexpr float kLength = 46000;
constexpr int kMaxTerms = 4096;

// With a squared length of at least this many times its largest square, its elements fit an int16.
constexpr float kPeakFactor = 2;

// Raises a size so far that underflow is small beside it, and gives up on one that could overflow.
float bounded(float size) {
  return size <= 0x1p40F ? std::max(size, 0x1p-30F) : std::numeric_limits<float>::infinity();
}

// A row of a tile. Each lane of `sums` gains the dot product of the pair in `a` with its own in
// `b`. They are in assembly because the order of the instructions is worth a tenth of the time, and
// because their callers are not compiled for VNNI.
template <class L>
struct Pairs {
  static constexpr int kVectors = 0;
};

#ifdef __AVX2__
template <>
struct Pairs<BuildLevel> {
  static constexpr int kVectors = 2;

  static void add(BuildLevel::Ints* sums, const float* a, const BuildLevel::Lanes* b) {
    __m256 low, high = _mm256_broadcast_ss(a);
    asm("vpmaddwd %4, %3, %2; vpmaddwd %5, %3, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
        : "+x"(sums[0]), "+x"(sums[1]), "=&x"(low), "+&x"(high)
        : "x"(b[0]), "x"(b[1]));
  }
};
#endif

#ifdef TERCET_AVX512
template <>
struct Pairs<WideLevel> {
  static constexpr int kVectors = 4;

  TERCET_AVX512 static void add(WideLevel::Ints* sums, const float* a, const WideLevel::Lanes* b) {
    TERCET_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      asm("vpdpwssd %2, %1, %0" : "+v"(sums[j]) : "v"(_mm512_set1_ps(*a)), "v"(b[j]));
    }
  }
};
#endif

bool has_fast_pairs() {
#ifdef TERCET_AVX512
  if (__builtin_cpu_supports("avx512f")) return __builtin_cpu_supports("avx512vnni");
#endif
  return Pairs<BuildLevel>::kVectors > 0;
}

// Adds the terms of a strip of heads to `totals`, for the keys from the strip `k` on.
template <class L, int kVectors>
TERCET_INLINE inline void add_heads(const float* q, Panel k, const float* factors,
                                    typename L::Lanes (&totals)[kVectors]) {
  typename L::Ints sums[kTileRows][kVectors] = {};
  for (int64_t pair = 0; pair < k.rows; ++pair) {
    typename L::Lanes keys[kVectors];
    TERCET_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const int key = j * L::kLanes;
      keys[j] =
          L::at(k.data + (key / kLineFloats * k.rows + pair) * kLineFloats + key % kLineFloats);
    }
    TERCET_UNROLL
    for (int i = 0; i < kTileRows; ++i) Pairs<L>::add(sums[i], q + pair * kTileRows + i, keys);
  }
  TERCET_UNROLL
  for (int i = 0; i < kTileRows; ++i) {
    TERCET_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const auto positive = sums[i][j] < 0 ? 0 : sums[i][j];
      totals[j] += factors[i] * __builtin_convertvector(positive, typename L::Lanes);
    }
  }
}

}  // namespace

bool Screen::suits(const Params& p) {
  constexpr int kMinProducts = 1024;  // fewer cost less than their ranking
  return has_fast_pairs() && std::max(p.heads, p.width) <= kMaxTerms &&
         p.heads * p.width >= kMinProducts;
}

Screen::Screen(const Params& p, Launch& scratch)
    : heads_(p.heads),
      pairs_(ceil_div(p.width, 2)),
      roundings_(0x1p-24F * static_cast<float>(p.width + 2 * p.heads + 32)),
      staged_(Panel::take(scratch, kLineFloats, ceil_div(p.width, 2))),
      q_(Panel::take(scratch, kBlockQueries, round_up(heads_, kTileRows) * staged_.columns)),
      k_(Panel::take(scratch, kSweepKeys / kLineFloats * pairs_, kLineFloats)),
      head_factors_(Panel::take(scratch, kBlockQueries, heads_)),
      key_factors_(take_vector(scratch, kSweepKeys)) {}

Panel Screen::strip(int column) const { return k_.slice(column / kLineFloats * pairs_, pairs_); }

// Two passes, so that no row waits for its square root. The rows' padding holds zeros.
void Screen::quantize(Panel rows, float* lengths) {
  using Eight = Eigen::Array<float, 8, 1>;
  using Half [[gnu::may_alias]] = int16_t;
  constexpr float kRounder = 0x1.8p23F;  // a sum with it ends in the nearest integer
  for (int i = 0; i < rows.rows; ++i) {
    Eight squares = Eight::Zero(), peaks = Eight::Zero();
    for (int at = 0; at < rows.columns; at += kLineFloats) {
      const Eight low = Eight::Map(rows[i] + at).square(),
                  high = Eight::Map(rows[i] + at + 8).square();
      squares += low + high;
      peaks = peaks.max(low.max(high));
    }
    lengths[i] = bounded(std::sqrt(std::max(squares.sum(), kPeakFactor * peaks.maxCoeff())));
  }
  for (int i = 0; i < rows.rows; ++i) {
    const float scale = kLength / lengths[i];
    Eight moves = Eight::Zero();
    for (int at = 0; at < rows.columns; at += kLineFloats) {
      using Line = Eigen::Array<float, kLineFloats, 1>;
      const Line scaled = scale * Line::Map(rows[i] + at), rounded = scaled + kRounder;
      const Line move = (rounded - kRounder - scaled).square();
      moves += move.head<8>() + move.tail<8>();
      Half* to = reinterpret_cast<Half*>(staged_[i]) + at;
#pragma omp simd
      for (int j = 0; j < kLineFloats; ++j) {
        to[j] = static_cast<int16_t>(std::bit_cast<int32_t>(rounded.data()[j]));
      }
    }
    worst_move_ = std::max(worst_move_, moves.sum());
  }
}

void Screen::set_query(int i, Panel q, const float* weights) {
  float mass = 0;
  for (int first = 0; first < heads_; first += kTileRows) {
    const int count = std::min(kTileRows, heads_ - first);
    float* factors = head_factors_[i] + first;
    quantize(q.slice(first, count), factors);
    for (int g = 0; g < count; ++g) {
      mass += std::abs(factors[g] *= weights[first + g]);
      factors[g] *= 1 / (kLength * kLength);
    }
    float* to = q_[i] + first * pairs_;
#pragma omp simd
    for (int64_t pair = 0; pair < pairs_; ++pair) {
      for (int row = 0; row < kTileRows; ++row) to[pair * kTileRows + row] = staged_[row][pair];
    }
  }
  masses_[i] = bounded(mass);
}

void Screen::set_keys(int column, Panel keys, const float* scales) {
  float* factors = &key_factors_[column];
  quantize(keys, factors);
  for (int j = 0; j < keys.rows; ++j) {
    if (scales) factors[j] *= scales[j];
    longest_key_ = std::max(longest_key_, bounded(std::abs(factors[j])));
  }
  transpose(staged_.top(keys.rows), strip(column));
}

// Rows past the last head have a factor of zero.
void Screen::estimate(int i, int start, int end, float* scores) const {
  const float* factors = head_factors_[i];
  const float *q = q_[i], *next_q = q_[std::min(i + 1, kBlockQueries - 1)];
  run([=, this]<class L>(L) TERCET_INLINE {
    if constexpr (constexpr int kVectors = Pairs<L>::kVectors; kVectors > 0) {
      constexpr int kKeys = kVectors * L::kLanes;
      static_assert(kSweepKeys % kKeys == 0);
      int64_t fetched = 0;
      for (int key = start / kKeys * kKeys; key < end; key += kKeys) {
        typename L::Lanes totals[kVectors] = {};
        for (int g = 0; g < heads_; g += kTileRows) {
          if (fetched < q_.columns) prefetch_to_l2(next_q + fetched);
          fetched += kLineFloats;
          add_heads<L>(q + g * pairs_, strip(key), factors + g, totals);
        }
        for (int j = 0; j < kVectors; ++j) {
          const int column = key + j * L::kLanes;
          L::at(scores + column) = totals[j] * L::at(key_factors_.data() + column);
        }
      }
    }
  });
}

float Screen::margin(int i) const {
  constexpr float kSecondOrder = 1.01F;
  const float slack = kSecondOrder * (2 * std::sqrt(worst_move_) / kLength + roundings_);
  return 2 * slack * masses_[i] * longest_key_;
}

}  // namespace tercet::index_topk
