// Many queries add to each key's gradient. The queries of a batch row are dealt in turn to a few
// parts, and each part is one task, which adds into an fp32 copy of that row's gradient. The copies
// are then summed in order and rounded once, so the bits do not depend on which thread ran what.
//
// Large copies cost more to clear and sum than they save. Parts then share one, with a lock for
// each key. A deterministic call cannot, and so has only as many parts as it can afford copies.
#pragma once

#include "cpu/key_chunks.h"

namespace tercet::cpu {

// The queries of one task: `first`, `first + step` and so on.
struct Part {
  int batch;
  int first;
  int step;
};

struct Partition {
  // `key_floats` is the size of the key gradients of one batch row.
  Partition(const Launch& launch, Tokens queries, int64_t key_floats);

  [[nodiscard]] int64_t tasks() const { return int64_t{batch} * parts; }
  Part operator[](int64_t task) const {
    return {static_cast<int>(task / parts), static_cast<int>(task % parts), parts};
  }

  int batch;
  int parts;   // of each batch row
  int copies;  // one for each part, or one in all
};

class KeyGradient {
 public:
  // Takes the copies and, unless planning, zeroes them.
  KeyGradient(Launch& launch, const Partition& partition, int keys, const Operand& d_k);

  // `write(sums, rows)` adds the term of the chunk's key i to `sums[rows[i]]`. `spare` has room for
  // a chunk of keys.
  template <class Write>
  void add(Part part, const KeyChunk& chunk, Panel spare, Write write) const {
    if (partition_.parts == partition_.copies) return write(copy(copy_of(part)), chunk.keys.data());
    spare.clear();
    write(spare, kInOrder.data());
    add_under_locks(part, chunk, spare);
  }

  // d_k[chunk.keys] += a^T b
  void add(Part part, const KeyChunk& chunk, Panel a, Panel b, Panel spare) const;

  void store(const Launch& launch) const;

 private:
  static const std::array<int, kChunkKeys> kInOrder;

  [[nodiscard]] int64_t copy_of(Part part) const;
  [[nodiscard]] Panel copy(int64_t index) const;
  void add_under_locks(Part part, const KeyChunk& chunk, Panel terms) const;

  Partition partition_;
  int keys_;
  Operand d_k_;
  int64_t stride_;
  float* sums_;
  int* locks_;  // one for each key, if the parts share
};

}  // namespace tercet::cpu
