// The CPU kernels take the streams in pieces of a few channels, which stay in the L1 cache.
#pragma once

#include "cpu/convert.h"
#include "cpu/tasks.h"
#include "mhc/params.h"

namespace tercet::mhc {

inline constexpr int kPieceChannels = 256;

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

  // These channels of a tensor, from a stream on.
  [[nodiscard]] cpu::Operand of(Rows rows, int stream = 0) const {
    return {dtype, {cpu::from_head(rows, stream, dtype).from_channel(first, dtype)}, {channels}};
  }

  // Reads one token, a stream to each row, and returns the part of the panel that it filled.
  [[nodiscard]] cpu::Panel load(Rows rows, int token, cpu::Panel to) const {
    of(rows).load({0, token}, to);
    return to.left(channels);
  }

  // Reads one stream of consecutive tokens, with zeros up to a whole line.
  [[nodiscard]] cpu::Panel load_run(Rows rows, int stream, int token, cpu::Panel to) const {
    of(rows, stream).load_run({0, token}, to);
    for (int row = 0; row < to.rows; ++row) {
      std::fill(to[row] + channels, to[row] + round_up(channels, cpu::kLineFloats), 0.0F);
    }
    return to.left(channels);
  }
};

// to += the sum over i of weight(i) rows[i], four rows to a pass.
template <class Weight>
void add_rows(cpu::Panel rows, Weight weight, cpu::Vector to) {
  int i = 0;
  for (; i + 4 <= rows.rows; i += 4) {
    to += weight(i) * rows.row(i) + weight(i + 1) * rows.row(i + 1) +
          weight(i + 2) * rows.row(i + 2) + weight(i + 3) * rows.row(i + 3);
  }
  for (; i < rows.rows; ++i) to += weight(i) * rows.row(i);
}

inline float dot(const cpu::Vector& a, const cpu::Vector& b) { return (a * b).sum(); }

// Calls `worker.run(task)` for every task.
template <class Worker, class Params>
void run_tasks(const Params& p, Launch& launch, int64_t tasks) {
  cpu::for_each_task<Worker>(p, launch, tasks, [](Worker& worker, int64_t task) {
    [[maybe_unused]] const cpu::FlushSubnormals flush;
    worker.run(static_cast<int>(task));
  });
}

}  // namespace tercet::mhc
