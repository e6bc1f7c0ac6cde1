// ldmatrix, stmatrix, mma and wgmma. The layouts follow the PTX manual and share no code with the
// library's, so that a mistake there shows.
#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "emulator/fp8.h"
#include "emulator/state.h"

namespace emulator {
namespace {

constexpr int kRows = 16;  // of one warp's result
constexpr int kDepth = 16;
constexpr int kMaxColumns = 256;

using Left = float[kRows][kDepth];

template <class Share, class Function>
void converge_whole_warp(const char* name, Share& share, Function function) {
  if (self->warp->live != kEveryLane) fail(std::string(name) + " needs all 32 lanes");
  converge(name, kEveryLane, share, function);
}

float widen(Half type, uint32_t bits) {
  return type == Half::kBFloat16 ? std::bit_cast<float>(bits << 16) : _cvtsh_ss(bits & 0xffff);
}

void widen_pair(Half type, uint32_t pair, float& low, float& high) {
  low = widen(type, pair);
  high = widen(type, pair >> 16);
}

void place_left(Half type, const uint32_t* registers, int lane, Left& a) {
  for (int i = 0; i < 4; ++i) {
    float* to = &a[lane / 4 + i % 2 * 8][lane % 4 * 2 + i / 2 * 8];
    widen_pair(type, registers[i], to[0], to[1]);
  }
}

// Adds a b to 8 columns of the result, which are elements first to first + 3 of each lane's d.
void multiply_strip(const Left& a, const float* b, int pitch, float* const* d, int first) {
  for (int row = 0; row < kRows; ++row) {
    __m256 sums = _mm256_setzero_ps();
    for (int k = 0; k < kDepth; ++k) sums += a[row][k] * _mm256_loadu_ps(b + k * pitch);
    for (int column = 0; column < 8; ++column) {
      d[row % 8 * 4 + column / 2][first + row / 8 * 2 + column % 2] += sums[column];
    }
  }
}

struct MatrixShare {
  std::array<uint16_t, 8> halves;  // of up to four registers
  int count;
  uint32_t address;
  bool transpose;
};

// Calls move(element in shared memory, element in a register) for every element.
template <class Move>
void for_each_element(MatrixShare* const* lanes, Move move) {
  for (int matrix = 0; matrix < lanes[0]->count; ++matrix) {
    for (int row = 0; row < 8; ++row) {
      auto* line = static_cast<uint16_t*>(shared_pointer(lanes[8 * matrix + row]->address, 16, 16));
      for (int column = 0; column < 8; ++column) {
        const int place = lanes[0]->transpose ? 8 * column + row : 8 * row + column;
        move(line[column], lanes[place / 2]->halves[2 * matrix + place % 2]);
      }
    }
  }
}

// Notes `extent` rows of A or columns of B, from `first` on. Chunk 2 i + j has the depths from 8 j
// of row i or, if transposed, chunk 16 i + k has depth k of the rows from 8 i.
std::vector<OperandChunk> read_operand(uint64_t descriptor, bool transposed, int first,
                                       int extent) {
  const auto field = [descriptor](int shift) { return (descriptor >> shift & 0x3fff) * 16; };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  const uint32_t line = std::array{16, 128, 64, 32}[descriptor >> 62];  // the swizzle, in bytes
  const uint32_t line_chunks = line / 16;
  const bool swizzled = line > 16;
  std::vector<OperandChunk> chunks(2 * extent);
  for (int i = 0; i < 2 * extent; ++i) {
    uint32_t address = start;
    if (transposed) {
      const uint32_t group = first / 8 + i / kDepth, k = i % kDepth;
      address += group / line_chunks * (swizzled ? leading : stride) + group % line_chunks * 16 +
                 k / 8 * (swizzled ? stride : leading) + k % 8 * line;
    } else {
      const uint32_t row = first + i / 2;
      address += row / 8 * stride + row % 8 * line + i % 2 * (swizzled ? 16 : leading);
    }
    chunks[i].place = shared_pointer(address ^ (address >> 7 & (line_chunks - 1)) << 4, 16, 16);
    read_through_async_proxy(chunks[i].at_start.data(), chunks[i].place, 16);
  }
  return chunks;
}

std::array<uint16_t, 8> unchanged_bits(const OperandChunk& chunk) {
  std::array<uint16_t, 8> bits = chunk.at_start;
  if (poison_differences(bits.data(), chunk.place, 16)) {
    note("waits for a wgmma whose operand has changed since it started", chunk.place);
  }
  return bits;
}

// Writes element (row or column i, depth k) to to[i * step + k * depth_step].
void widen_operand(Half type, const std::vector<OperandChunk>& chunks, bool transposed, float* to,
                   int step, int depth_step) {
  for (int i = 0; i < std::ssize(chunks); ++i) {
    const std::array<uint16_t, 8> bits = unchanged_bits(chunks[i]);
    float* first = to + (transposed ? i / kDepth * 8 * step + i % kDepth * depth_step
                                    : i / 2 * step + i % 2 * 8 * depth_step);
    for (int j = 0; j < 8; ++j) first[j * (transposed ? step : depth_step)] = widen(type, bits[j]);
  }
}

// One row of A or column of B, with the power of two that each element's exponent field means.
struct Fp8Line {
  static constexpr int kDepth = 32;
  float values[kDepth], powers[kDepth];

  Fp8Line(const std::vector<OperandChunk>& chunks, size_t line) {
    const auto bytes = std::bit_cast<std::array<uint8_t, kDepth>>(
        std::array{unchanged_bits(chunks[2 * line]), unchanged_bits(chunks[2 * line + 1])});
    for (int k = 0; k < kDepth; ++k) {
      const int exponent = bytes[k] >> 3 & 15, fraction = bytes[k] & 7;
      const float power = static_cast<float>(1 << std::max(exponent, 1)) / 128;
      const float magnitude = power * static_cast<float>((exponent ? 8 : 0) + fraction) / 8;
      values[k] = (bytes[k] & 0x7f) == 0x7f ? NAN : bytes[k] & 0x80 ? -magnitude : magnitude;
      powers[k] = magnitude == 0 ? 0 : power;
    }
  }
};

// Hopper aligns the terms to the largest exponent among them and truncates each, and then their
// sum, to 13 bits of fraction. The manual is silent on this; Microsoft's MMA-Sim measured it.
float truncated_dot(const Fp8Line& a, const Fp8Line& b, float addend) {
  constexpr uint32_t kExponent = 0x7f800000U, kKeptBits = ~0U << 10;
  uint32_t top = std::bit_cast<uint32_t>(addend) & kExponent;
  for (int k = 0; k < Fp8Line::kDepth; ++k) {
    top = std::max(top, std::bit_cast<uint32_t>(a.powers[k] * b.powers[k]));
  }
  const float unit = top == 0 ? 1 : std::bit_cast<float>(top) * 0x1p-13F;
  __m256 sums = _mm256_setzero_ps();
  for (int k = 0; k < Fp8Line::kDepth; k += 8) {
    const __m256 terms = _mm256_loadu_ps(a.values + k) * _mm256_loadu_ps(b.values + k) * (1 / unit);
    sums += _mm256_round_ps(terms, _MM_FROUND_TO_ZERO);
  }
  float sum = std::trunc(addend / unit);
  for (int i = 0; i < 8; ++i) sum += sums[i];
  return std::bit_cast<float>(std::bit_cast<uint32_t>(sum * unit) & kKeptBits);
}

void finish_e4m3(const Product& product) {
  std::vector<Fp8Line> rows;
  rows.reserve(kRows);
  for (int row = 0; row < kRows; ++row) rows.emplace_back(product.a, row);
  for (int column = 0; column < product.instruction.columns; ++column) {
    const Fp8Line b(product.b, column);
    for (int row = 0; row < kRows; ++row) {
      float& d = product.d[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2];
      d = truncated_dot(rows[row], b, product.instruction.add ? d : 0);
    }
  }
}

template <bool kE4M3>
void start_wgmma(Wgmma own) {
  converge_whole_warp("wgmma", own, [](Wgmma* const* lanes) {
    const Wgmma& first = *lanes[0];
    Product started{.instruction = first, .e4m3 = kE4M3};
    for (int lane = 0; lane < kLanes; ++lane) {
      const Wgmma& share = *lanes[lane];
      if (share.a != first.a || share.b != first.b) fail("its lanes' wgmma descriptors differ");
      started.d[lane] = share.d;
      if (share.a_registers) std::copy_n(share.a_registers, 4, started.a_registers[lane].begin());
    }
    if (!first.a_registers) {
      started.a = read_operand(first.a, first.transpose_a, self->warp->index % 4 * kRows, kRows);
    }
    started.b = read_operand(first.b, first.transpose_b, 0, first.columns);
    self->warp->products.start(std::move(started));
  });
}

}  // namespace

void load_matrices(uint32_t* registers, int count, uint32_t address, bool transpose) {
  MatrixShare own{{}, count, address, transpose};
  converge_whole_warp("ldmatrix", own, [](MatrixShare* const* lanes) {
    for_each_element(lanes, [](uint16_t stored, uint16_t& held) { held = stored; });
  });
  std::memcpy(registers, own.halves.data(), count * sizeof(uint32_t));
}

void store_matrices(const uint32_t* registers, int count, uint32_t address, bool transpose) {
  MatrixShare own{{}, count, address, transpose};
  std::memcpy(own.halves.data(), registers, count * sizeof(uint32_t));
  converge_whole_warp("stmatrix", own, [](MatrixShare* const* lanes) {
    for_each_element(lanes, [](uint16_t& stored, uint16_t held) { stored = held; });
  });
}

void mma(Half type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  struct Share {
    Half type;
    float* d;
    const uint32_t* a;
    uint32_t b[2];
  } own{type, d, a, {b0, b1}};
  converge_whole_warp("mma", own, [](Share* const* lanes) {
    Left left;
    float right[kDepth][8];
    float* results[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const Share& share = *lanes[lane];
      place_left(share.type, share.a, lane, left);
      for (int i = 0; i < 2; ++i) {
        const int k = lane % 4 * 2 + 8 * i;
        widen_pair(share.type, share.b[i], right[k][lane / 4], right[k + 1][lane / 4]);
      }
      results[lane] = share.d;
    }
    multiply_strip(left, right[0], 8, results, 0);
  });
}

void Product::finish() const {
  if (e4m3) return finish_e4m3(*this);
  const auto& [type, columns, own_d, add, from_registers, a_descriptor, b_descriptor, transpose_a,
               transpose_b] = instruction;
  Left left;
  float right[kDepth * kMaxColumns];
  widen_operand(type, a, transpose_a, left[0], kDepth, 1);
  widen_operand(type, b, transpose_b, right, 1, columns);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (from_registers) place_left(type, a_registers[lane].data(), lane, left);
    if (!add) std::fill_n(d[lane], columns / 2, 0.0F);
  }
  for (int column = 0; column < columns; column += 8) {
    multiply_strip(left, right + column, columns, d.data(), column / 2);
  }
}

void wgmma(const Wgmma& product) { start_wgmma<false>(product); }

void wgmma_e4m3(int columns, float* d, bool add, uint64_t a, uint64_t b) {
  start_wgmma<true>({.columns = columns, .d = d, .add = add, .a = a, .b = b});
}

void wgmma_commit() {
  converge("wgmma.commit_group", kEveryLane, nullptr,
           [](void* const* /*shares*/) { self->warp->products.commit(); });
}

void wgmma_wait(int pending_groups) {
  converge_whole_warp("wgmma.wait_group", pending_groups,
                      [](int* const* lanes) { self->warp->products.finish_groups(*lanes[0]); });
}

}  // namespace emulator
