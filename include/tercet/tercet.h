// The whole C++ API. Start with runtime.h.
#pragma once

#include "tercet/attention_target.h"
#include "tercet/causal_conv.h"
#include "tercet/compress_kv.h"
#include "tercet/dense_loss.h"
#include "tercet/gated_rms_norm.h"
#include "tercet/index_topk.h"
#include "tercet/indexer_loss.h"
#include "tercet/kda.h"
#include "tercet/key_ranges.h"
#include "tercet/mhc.h"
#include "tercet/norm_rope.h"
#include "tercet/quantize.h"
#include "tercet/sink_attention.h"
#include "tercet/sparse_attention.h"
