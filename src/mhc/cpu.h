// The CPU kernels take the streams in pieces, which are short enough to stay in the core's own
// caches and long enough for it to prefetch them.
#pragma once

#include "cpu/convert.h"
#include "cpu/tasks.h"
#include "cpu/vectors.h"
#include "mhc/params.h"

namespace tercet::mhc {

inline constexpr int kPieceChannels = 1024;

struct Piece {
  DType dtype;
  int first;
  int channels;

  static int count(const Sizes& p) { return ceil_div(p.width, kPieceChannels); }
  static cpu::Panel take(const Sizes& p, Launch& scratch, int rows) {
    return cpu::Panel::take(scratch, rows, std::min(p.width, kPieceChannels));
  }

  Piece(const Sizes& p, int index)
      : dtype(p.dtype),
        first(index * kPieceChannels),
        channels(std::min(kPieceChannels, p.width - first)) {}

  // These channels of one stream of a token.
  [[nodiscard]] cpu::StagedRow row(Rows rows, int token, int stream, float* spare) const {
    return {dtype, of(rows, stream), {0, token}, channels, spare};
  }

  // Reads one stream of consecutive tokens, with zeros up to a whole line.
  [[nodiscard]] cpu::Panel load_run(Rows rows, int stream, int token, cpu::Panel to) const {
    cpu::Operand{dtype, {of(rows, stream)}, {channels}}.load_run({0, token}, to);
    for (int row = 0; row < to.rows; ++row) {
      std::fill(to[row] + channels, to[row] + round_up(channels, cpu::kLineFloats), 0.0F);
    }
    return to.left(channels);
  }

 private:
  [[nodiscard]] Rows of(Rows rows, int stream) const {
    return cpu::from_head(rows, stream, dtype).from_channel(first, dtype);
  }
};

// Reads a piece of every stream of a token.
class StreamReader {
 public:
  StreamReader(const Sizes& p, Launch& scratch)
      : spares_(Piece::take(p, scratch, p.streams)), rows_(scratch.take<const float*>(p.streams)) {}

  cpu::RowList read(const Piece& piece, const Rows& rows, int token) {
    const auto streams = static_cast<int>(spares_.rows);
    for (int i = 0; i < streams; ++i) rows_[i] = piece.row(rows, token, i, spares_[i]).read();
    return {rows_, streams, piece.channels};
  }

 private:
  cpu::Panel spares_;
  const float** rows_;
};

// A row and its weight in a sum.
struct Term {
  float weight;
  const float* row;
};

// to = the sum of the terms, of which `to` may be one.
template <class... Terms>
void set_terms(float* to, int count, Terms... terms) {
  cpu::run_vectors(count, [=]<class L>(L, int c) TERCET_INLINE {
    L::loose(to + c) = (... + (terms.weight * L::loose(terms.row + c)));
  });
}

// to += the sum over i of weight(i) rows[i], four rows to a pass.
template <class Weight>
void add_rows(cpu::RowList rows, Weight weight, float* to) {
  const auto term = [&](int i) { return Term{weight(i), rows[i]}; };
  const Term so_far{1, to};
  int i = 0;
  for (; i + 4 <= rows.rows; i += 4) {
    set_terms(to, rows.columns, so_far, term(i), term(i + 1), term(i + 2), term(i + 3));
  }
  for (; i < rows.rows; ++i) set_terms(to, rows.columns, so_far, term(i));
}

// Stores that sum alone.
template <class Weight>
void combine(cpu::RowList rows, Weight weight, const cpu::StagedRow& to) {
  std::fill_n(to.place(), rows.columns, 0.0F);
  add_rows(rows, weight, to.place());
  to.store();
}

// sums[i] += rows[i] . row
inline void add_dots(cpu::RowList rows, const float* row, float* sums) {
  cpu::run([=](auto level) TERCET_INLINE {
    for (int i = 0; i < rows.rows; ++i) sums[i] += cpu::dot(level, rows[i], row, rows.columns);
  });
}

// Calls `worker.run(task)` for every task.
template <class Worker, class Params>
void run_tasks(const Params& p, Launch& launch, int64_t tasks) {
  cpu::for_each_task<Worker>(p, launch, tasks, [](Worker& worker, int64_t task) {
    [[maybe_unused]] const cpu::FlushSubnormals flush;
    worker.run(static_cast<int>(task));
  });
}

}  // namespace tercet::mhc
