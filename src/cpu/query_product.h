// Multiplies one query by many chunks of keys. With few heads, q k^T is a dot product for each
// pair. Many heads fill the vector lanes themselves, so q is transposed once and each chunk takes
// the faster product k q^T, whose small result is transposed back.
#pragma once

#include "cpu/key_chunks.h"
#include "cpu/products.h"

namespace tercet::cpu {

class QueryProduct {
 public:
  QueryProduct(Launch& scratch, int heads, int width) {
    if (heads < many_heads_) return;
    q_transposed_ = Panel::take(scratch, width, heads);
    s_transposed_ = Panel::take(scratch, kChunkKeys, heads);
  }

  // `q` must stay as it is while it is in use.
  void set(Panel q) {
    q_ = q;
    if (q.rows >= many_heads_) transpose(q, q_transposed_);
  }

  // s = q k^T
  void operator()(RowList k, Panel s) const {
    if (q_.rows < many_heads_) return multiply_transposed(q_, k, s);
    multiply(k, q_transposed_, s_transposed_);
    transpose(s_transposed_.top(k.rows), s);
  }

 private:
  int many_heads_ = 2 * vector_lanes();
  Panel q_, q_transposed_, s_transposed_;
};

}  // namespace tercet::cpu
