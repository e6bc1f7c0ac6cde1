// What one block of a sweep does.
#pragma once

#include "cuda/warp.cuh"
#include "kda/sm90/kernels.h"

namespace tercet::kda::sm90 {

// A block's share of the work. It lives in shared memory, where it takes no registers.
struct Share {
  int head, key_head;
  Piece segment;
};

struct Job {
  const Sweep& sweep;
  const Segments& segments;
  Pass pass;
  const int &head, &key_head;
  const Piece& segment;

  TERCET_DEVICE Job(const Sweep& sweep, const Segments& segments, Pass pass, const Share& share)
      : sweep(sweep),
        segments(segments),
        pass(pass),
        head(share.head),
        key_head(share.key_head),
        segment(share.segment) {}

  [[nodiscard]] TERCET_DEVICE bool reverse() const { return sweep.mode == Mode::kReverse; }
  [[nodiscard]] TERCET_DEVICE bool at_edge(bool last) const {
    return (segment.last && last) || (segment.first && !last);
  }
  [[nodiscard]] TERCET_DEVICE bool opens() const { return at_edge(reverse()); }
  [[nodiscard]] TERCET_DEVICE bool closes() const { return at_edge(!reverse()); }
  [[nodiscard]] TERCET_DEVICE bool summarises() const { return pass == Pass::kFirst && !opens(); }
  [[nodiscard]] TERCET_DEVICE int steps() const {
    return ceil_div(segment.span.length(), kBlockTokens);
  }

  [[nodiscard]] TERCET_DEVICE bool needed() const {
    if (!segment) return false;
    return pass == Pass::kFirst ? !closes() : closes() || (!opens() && sweep.results);
  }

  [[nodiscard]] TERCET_DEVICE Mode mode() const {
    if (!summarises() || reverse()) return sweep.mode;
    return sweep.finds_transitions ? Mode::kTransition : Mode::kForward;
  }

  // The cut at which the sweep enters or leaves the segment.
  [[nodiscard]] TERCET_DEVICE int cut(bool leaving) const {
    return segments.pieces.cut_at(segment.span[leaving == reverse() ? 0 : segment.span.length()]);
  }

  [[nodiscard]] TERCET_DEVICE Span tokens(int step, bool backwards) const {
    const Span& all = segment.span;
    const int start = all.start + (backwards ? steps() - 1 - step : step) * kBlockTokens;
    return {all.batch, start, min(start + kBlockTokens, all.end)};
  }
};

}  // namespace tercet::kda::sm90
