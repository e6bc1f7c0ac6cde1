// Estimates scores in 16-bit integers, which multiply faster than floats, with a bound on the
// error.
//
// Each head of a query, and each key, is scaled from its length to L and rounded. If that moves
// none by more than e, a dot product, which is then exact, is off by at most (2 + e / L) e / L of
// |q| |k|. The ReLU widens no gap, so
//
//   |estimate - fp32 score| <= slack |k| sum_g |w[g]| |q[g]|
//
// where the slack is that share and all the fp32 roundings on both sides. This holds too with any
// larger number for a length.
#pragma once

#include <array>

#include "cpu/panel.h"
#include "index_topk/params.h"

namespace tercet::index_topk {

inline constexpr int kBlockQueries = 64;

// A chunk stays in L2. The block's queries may not, so each must meet many keys once it is fetched.
inline constexpr int kSweepKeys = 384;

class Screen {
 public:
  // Whether it can save time at these sizes, on this CPU.
  static bool suits(const Params& p);

  Screen(const Params& p, Launch& scratch);

  // Forgets the last block's queries and keys.
  void restart() { longest_key_ = worst_move_ = 0; }

  void set_query(int i, cpu::Panel q, const float* weights);

  // Up to a line's worth of the chunk's keys, from `column` on. `scales` may be null.
  void set_keys(int column, cpu::Panel keys, const float* scales);

  // Fills a chunk's `scores`, at least from `start` to `end`.
  void estimate(int i, int start, int end, float* scores) const;

  // Of the keys so far, two whose estimates differ by this much have their scores in the same
  // order. It is not finite if nothing can be said.
  [[nodiscard]] float margin(int i) const;

 private:
  [[nodiscard]] cpu::Panel strip(int column) const;

  // Rounds the rows into staged_, and gives the lengths that it took them to have.
  void quantize(cpu::Panel rows, float* lengths);

  int heads_;
  int64_t pairs_;    // a rounded row holds two neighbouring channels in each element
  float roundings_;  // their share of the slack
  cpu::Panel staged_;
  cpu::Panel q_;             // a row for each query: strips of 4 heads, each transposed
  cpu::Panel k_;             // strips of 16 keys, each transposed
  cpu::Panel head_factors_;  // a row for each query
  cpu::Vector key_factors_;
  std::array<float, kBlockQueries> masses_{};  // sum_g |w[g]| |q[g]|
  float longest_key_ = 0;
  float worst_move_ = 0;  // e, squared
};

}  // namespace tercet::index_topk
