#include "tercet/sink_attention.h"

#include "bindings/python.h"

using namespace tercet;
using namespace tercet::binding;

namespace {

SinkInputs sinks(Reader& in) {
  return {in.tensor(), in.tensor(), in.tensor(), in.tensor(),
          in.tensor(), in.tensor(), in.real(),   in.real()};
}

}  // namespace

TERCET_OPERATOR(merge_sinks,
                MergeSinks{sinks(in), in.tensor(), in.tensor(), in.tensor(), in.integer()})

TERCET_OPERATOR(attention_delta, AttentionDelta{in.tensor(), in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(merge_sinks_backward,
                MergeSinksBackward{sinks(in), in.tensor(), in.tensor(), in.tensor(), in.tensor(),
                                   in.tensor(), in.tensor(), in.tensor()})
