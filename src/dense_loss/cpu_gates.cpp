#include "dense_loss/cpu_gates.h"

#include <algorithm>
#include <array>

#include "cpu/levels.h"

namespace tercet::dense_loss {
namespace {

using namespace cpu;

constexpr int kQuad = 4, kPatterns = 1 << kQuad;

// The quads of a word go through the keys together, and their rows about fill L1.
constexpr int kWordQuads = 4, kWordHeads = kWordQuads * kQuad;

using QuadRows = std::array<float*, kWordQuads>;

}  // namespace

Gates::Gates(Launch& scratch, int heads, int width, int keys)
    : words_(ceil_div(heads, kWordHeads)),
      slots_(round_up<int64_t>(keys, kChunkKeys)),
      open_(scratch.take<uint32_t>(words_ * slots_)),
      q_sums_(Panel::take(scratch, int64_t{words_} * kWordQuads * kPatterns, width)),
      k_sums_(Panel::take(scratch, q_sums_.rows, width)) {}

// NaN opens a gate.
void Gates::record(const KeyChunk& chunk, Panel a) const {
  for (int word = 0; word < words_; ++word) {
    std::array<uint32_t, kChunkKeys> open{};
    for (int bit = 0; bit < std::min<int64_t>(kWordHeads, a.rows - word * kWordHeads); ++bit) {
      const float* row = a[word * kWordHeads + bit];
#pragma omp simd
      for (int i = 0; i < kChunkKeys; ++i) open[i] |= static_cast<uint32_t>(!(row[i] <= 0)) << bit;
    }
    std::ranges::copy(open, open_ + word * slots_ + chunk.slots[0]);
  }
}

void Gates::begin(Panel q, const float* weights) const {
  k_sums_.clear();
  for (int g = 0; g < q.rows; ++g) {
    const int first = g / kQuad * kPatterns, bit = 1 << g % kQuad;
    for (int row = first; row < first + bit; ++row) {
      q_sums_.row(row + bit) = q_sums_.row(row) + weights[g] * q.row(g);
    }
  }
}

template <class Visit>
void Gates::for_each_open(const KeyChunk& chunk, Panel table, Visit visit) const {
  run([=, this, &chunk]<class L>(L level) TERCET_INLINE {
    for (int word = 0; word < words_; ++word) {
      const uint32_t* open = open_ + word * slots_ + chunk.slots[0];
      for (int i = 0; i < chunk.size(); ++i) {
        if (open[i] == 0) continue;
        QuadRows rows;
        for (int quad = 0; quad < kWordQuads; ++quad) {
          const uint32_t pattern = (open[i] >> quad * kQuad) % kPatterns;
          rows[quad] = table[(word * kWordQuads + quad) * kPatterns + pattern];
        }
        visit(level, i, rows);
      }
    }
  });
}

void Gates::add_to_u(const KeyChunk& chunk, const float* d_scores) const {
  const RowList k = chunk.k;
  d_scores += chunk.slots[0];
  for_each_open(chunk, k_sums_, [=]<class L>(L, int i, QuadRows sums) TERCET_INLINE {
    const float d_score = d_scores[i], *key = k[i];
#pragma GCC unroll 2
    for (int at = 0; at < k.columns; at += L::kLanes) {
      const typename L::Lanes part = L::at(key + at);
      TERCET_UNROLL
      for (float* sum : sums) L::at(sum + at) += d_score * part;
    }
  });
}

void Gates::add_to_d_k(const KeyChunk& chunk, const float* d_scores, Panel d_k,
                       const int* rows) const {
  d_scores += chunk.slots[0];
  for_each_open(chunk, q_sums_, [=]<class L>(L, int i, QuadRows sums) TERCET_INLINE {
    const float d_score = d_scores[i];
    float* to = d_k[rows[i]];
    for (int at = 0; at < d_k.columns; at += L::kLanes) {
      L::at(to + at) += d_score * ((L::at(sums[0] + at) + L::at(sums[1] + at)) +
                                   (L::at(sums[2] + at) + L::at(sums[3] + at)));
    }
  });
}

void Gates::find_u(int head, Vector u) const {
  u = 0;
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    if (pattern >> head % kQuad & 1) u += k_sums_.row(head / kQuad * kPatterns + pattern);
  }
}

}  // namespace tercet::dense_loss
