#include "bindings/python.h"
#include "tercet/causal_conv.h"
#include "tercet/gated_rms_norm.h"

using namespace tercet;
using namespace tercet::binding;

namespace {

CausalConvInputs convolution(Reader& in) {
  return {in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.flag()};
}

GatedRmsNormInputs norm(Reader& in) {
  return {in.tensor(), in.tensor(), in.tensor(), in.real(), in.flag()};
}

}  // namespace

TERCET_OPERATOR(causal_conv, CausalConv{convolution(in), in.tensor(), in.tensor()})

TERCET_OPERATOR(causal_conv_backward,
                CausalConvBackward{convolution(in), in.tensor(), in.tensor(), in.tensor(),
                                   in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(gated_rms_norm, GatedRmsNorm{norm(in), in.tensor()})

TERCET_OPERATOR(gated_rms_norm_backward,
                GatedRmsNormBackward{norm(in), in.tensor(), in.tensor(), in.tensor(), in.tensor()})
