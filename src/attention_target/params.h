#pragma once

#include "core/launch.h"
#include "core/selection.h"

namespace tercet::attention_target {

struct Params {
  DType dtype;
  Tokens queries;
  int heads;
  Widths widths;
  SplitRows q;
  KeySetParams keys;  // always listed
  Rows lse;           // fp32
  float scale;
  Rows target;  // fp32
};

void run_cpu(const Params& p, Launch& launch);
void run_cuda(const Params& p, Launch& launch);
void run_sm90(const Params& p, Launch& launch);

}  // namespace tercet::attention_target
