// Dropout's mask is a function of the seed and the place, so it is never stored, and every backend
// finds the same one. The generator is Philox4x32-10 (Salmon et al., 2011). cuRAND has it too, but
// the CPU backend must build without the CUDA toolkit.
#pragma once

#include "core/rows.h"

namespace tercet::sink_attention {

// One draw decides this many consecutive sinks.
inline constexpr int kDrawSinks = 4;

struct Draw {
  uint32_t words[kDrawSinks];
};

TERCET_HOST_DEVICE constexpr Draw philox(Draw counter, uint32_t key_low, uint32_t key_high) {
  for (int round = 0; round < 10; ++round) {
    const uint32_t* word = counter.words;
    const uint64_t left = uint64_t{0xd2511f53} * word[0], right = uint64_t{0xcd9e8d57} * word[2];
    counter = {
        {static_cast<uint32_t>(right >> 32) ^ word[1] ^ key_low, static_cast<uint32_t>(right),
         static_cast<uint32_t>(left >> 32) ^ word[3] ^ key_high, static_cast<uint32_t>(left)}};
    key_low += 0x9e3779b9;
    key_high += 0xbb67ae85;
  }
  return counter;
}

// Where a call's queries and heads lie among those that dropout numbers.
struct Origin {
  uint32_t query;
  uint32_t batch_stride;  // in queries
  uint32_t head;
};

struct Dropout {
  const uint32_t* seed = nullptr;  // null keeps everything
  bool is_shard = false;           // whether an Origin follows the seed's two words
  uint32_t highest_kept = 0;
  float factor = 1;  // 1 / keep_prob

  // Bit i says whether sink first_sink + i is kept. Queries are numbered through the batch.
  [[nodiscard]] TERCET_HOST_DEVICE unsigned kept(Token query, uint32_t length, int head,
                                                 int first_sink) const {
    if (!seed) return ~0U;
    const Origin origin = is_shard ? Origin{seed[2], seed[3], seed[4]} : Origin{0, length, 0};
    const Draw place{{static_cast<uint32_t>(first_sink / kDrawSinks), origin.head + head,
                      origin.query + query.batch * origin.batch_stride + query.row, 0}};
    const Draw draw = philox(place, seed[0], seed[1]);
    unsigned bits = 0;
    for (int i = 0; i < kDrawSinks; ++i) bits |= unsigned{draw.words[i] <= highest_kept} << i;
    return bits;
  }
};

}  // namespace tercet::sink_attention
