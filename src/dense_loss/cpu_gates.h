// The gradient of a = q k^T under the ReLU is dI[j] where head g's gate is open for key j, and
// otherwise zero. A product with such a matrix only picks rows and adds them, and four heads have
// just 16 patterns of gates, so it needs one step for every four heads (the "Four Russians"):
//
//   d_k[j] += dI[j] times the sum of w q over j's open heads, which is looked up by pattern
//   u[g]    = the sum of dI[j] k[j] over g's open keys, which is collected by pattern
#pragma once

#include "cpu/key_chunks.h"

namespace tercet::dense_loss {

// One query's gates. A chunk's slots must be consecutive.
class Gates {
 public:
  Gates(Launch& scratch, int heads, int width, int keys);

  void record(const cpu::KeyChunk& chunk, cpu::Panel a) const;

  // Makes the tables, and empties u.
  void begin(cpu::Panel q, const float* weights) const;

  // `d_scores` is the query's whole row of dI. The chunk's key i has its gradient in `rows[i]`.
  void add_to_u(const cpu::KeyChunk& chunk, const float* d_scores) const;
  void add_to_d_k(const cpu::KeyChunk& chunk, const float* d_scores, cpu::Panel d_k,
                  const int* rows) const;

  void find_u(int head, cpu::Vector u) const;

 private:
  // Calls `visit(level, i, rows)` for each word of heads and each key i with an open gate there.
  // `rows` are those of `table` for the word's patterns.
  template <class Visit>
  void for_each_open(const cpu::KeyChunk& chunk, cpu::Panel table, Visit visit) const;

  int words_;
  int64_t slots_;
  uint32_t* open_;              // [words, slots]: a bit for each head
  cpu::Panel q_sums_, k_sums_;  // a row for each pattern of each four heads
};

}  // namespace tercet::dense_loss
