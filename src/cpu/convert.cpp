// Each conversion is written for a block of eight, which compiles to a few vector instructions.
#include "cpu/convert.h"

#include <bit>
#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "cpu/levels.h"

namespace tercet::cpu {
namespace {

constexpr int kBlock = 8;

// The bits of a float, or of a vector of them, to the nearest even bfloat16's. A NaN stays one.
template <class Bits>
Bits round_to_high_half(Bits wide) {
  const auto is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
  return (is_nan ? wide | 0x400000U : wide + 0x7fffU + (wide >> 16 & 1)) >> 16;
}

struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float value) : bits(round_to_high_half(std::bit_cast<uint32_t>(value))) {}
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <class From, class To>
void convert_block(const From* __restrict from, To* __restrict to) {
#pragma omp simd
  for (int i = 0; i < kBlock; ++i) to[i] = static_cast<To>(from[i]);
}

#ifdef __F16C__
// Compilers find none of these for themselves, and would make the first a call to memmove.
void convert_block(const float* from, float* to) { _mm256_storeu_ps(to, _mm256_loadu_ps(from)); }

void convert_block(const BFloat16* from, float* to) {
  const __m256i bits =
      _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  _mm256_storeu_ps(to, _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16)));
}

void convert_block(const float* from, BFloat16* to) {
  const auto wide = reinterpret_cast<BuildLevel::Bits>(_mm256_loadu_ps(from));
  const auto bits = reinterpret_cast<__m256i>(round_to_high_half(wide));
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(to),
      _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
}

void convert_block(const Eigen::half* from, float* to) {
  _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

void convert_block(const float* from, Eigen::half* to) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(_mm256_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT));
}
#endif

template <class From, class To>
void convert(const From* from, To* to, int count) {
  int i = 0;
  for (; i + kBlock <= count; i += kBlock) convert_block(from + i, to + i);
  for (; i < count; ++i) to[i] = static_cast<To>(from[i]);
}

// Calls `function` with a null pointer to the element type.
template <class Function>
void with_type(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function(static_cast<BFloat16*>(nullptr));
  if (dtype == DType::kFloat16) return function(static_cast<Eigen::half*>(nullptr));
  return function(static_cast<float*>(nullptr));
}

template <class T>
inline void load_row(const Operand& from, Token token, int head, float* to) {
  const auto [latent, rope] = from.widths;
  if (latent) convert(from.rows.latent.at<const T>(token, head), to, latent);
  if (rope) convert(from.rows.rope.at<const T>(token, head), to + latent, rope);
}

// Whether each key is fp32, in one piece, and made of whole lines.
bool has_panel_rows(const Operand& keys) {
  const auto& [latent, rope] = keys.rows;
  if (keys.dtype != DType::kFloat32 || !latent) return false;
  const bool joined =
      keys.widths.rope == 0 ||
      (rope.data == latent.from_channel(keys.widths.latent, keys.dtype).data &&
       rope.batch_stride == latent.batch_stride && rope.row_stride == latent.row_stride);
  return joined && reinterpret_cast<uintptr_t>(latent.data) % kLineBytes == 0 &&
         (latent.batch_stride | latent.row_stride | keys.widths.total()) % kLineFloats == 0;
}

}  // namespace

void Operand::load(Token token, Panel to) const {
  with_type(dtype, [&]<class T>(T*) {
    for (int head = 0; head < to.rows; ++head) load_row<T>(*this, token, head, to[head]);
  });
}

void Operand::load_run(Token first, Panel to) const {
  with_type(dtype, [&]<class T>(T*) {
    for (int i = 0; i < to.rows; ++i) load_row<T>(*this, {first.batch, first.row + i}, 0, to[i]);
  });
}

void Operand::gather(int batch, std::span<const int> keys, Panel spare, const float** found) const {
  if (has_panel_rows(*this)) {
    for (const int key : keys) *found++ = rows.latent.at<const float>({batch, key});
    return;
  }
  with_type(dtype, [&]<class T>(T*) {
    for (int i = 0; const int key : keys) {
      load_row<T>(*this, {batch, key}, 0, spare[i]);
      *found++ = spare[i++];
    }
  });
}

void Operand::store(Token token, Panel from) const {
  const int latent = widths.latent, rope = widths.rope;
  with_type(dtype, [&]<class T>(T*) {
    for (int head = 0; head < from.rows; ++head) {
      if (latent) convert(from[head], rows.latent.at<T>(token, head), latent);
      if (rope) convert(from[head] + latent, rows.rope.at<T>(token, head), rope);
    }
  });
}

void StagedRow::load_spare() const {
  with_type(dtype_, [&]<class T>(T*) { convert(static_cast<const T*>(data_), spare_, width_); });
}

void StagedRow::store_spare() const {
  with_type(dtype_, [&]<class T>(T*) { convert(spare_, static_cast<T*>(data_), width_); });
}

}  // namespace tercet::cpu
