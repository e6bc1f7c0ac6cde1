// The token recurrence in fp32, on any card. A state's columns never mix, in either direction:
//
//   forward   S *= decay    u = v - k . S    S += k (beta u)    out = q . S
//   reverse   dS += q d_out    y = k . dS    dv = beta y    dS -= k dv    dS *= decay
#pragma once

#include "kda/common.h"

namespace tercet::kda {

// The tokens between the states that a trail keeps.
inline constexpr int kStride = 16;

// What a sweep leaves for the gradients of keys, queries and gates.
struct Trail {
  States states;   // as the sweep enters each stride; numbered by piece, then by stride
  Rows residuals;  // u or y in fp32; a piece is a batch row
};

struct TokenSweep {
  enum class Direction : uint8_t { kForward, kReverse };

  Direction direction = Direction::kForward;
  Rows values;  // v or d_out; zero if absent
  Rows out;     // optional: the output or dv
  States from;  // each document's state where the sweep enters it; zero if absent
  bool from_identity = false;
  States to;  // optional: where the sweep leaves it

  // A sweep without a trail crosses whole documents, and saves the states at the cuts if they are
  // present. One with a trail crosses `count` pieces from `first` on, and starts from those states.
  Pieces pieces;
  States cuts;
  Trail trail;
  int first = 0;
  int count = 0;
};

void sweep(const Inputs& p, const TokenSweep& job, const Launch& launch);

}  // namespace tercet::kda
