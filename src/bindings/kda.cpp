#include "tercet/kda.h"

#include "bindings/python.h"

using namespace tercet;
using namespace tercet::binding;

namespace {

KdaInputs inputs(Reader& in) {
  return {in.tensor(),
          in.tensor(),
          in.tensor(),
          in.tensor(),
          in.tensor(),
          in.tensor(),
          in.tensor(),
          in.tensor(),
          in.real(),
          in.flag(),
          static_cast<KdaGate>(in.integer()),
          in.real(),
          in.real()};
}

}  // namespace

TERCET_OPERATOR(kda, Kda{.inputs = inputs(in),
                         .initial_state = in.tensor(),
                         .out = in.tensor(),
                         .final_state = in.tensor(),
                         .saved = in.optional_tensor()})

TERCET_OPERATOR(kda_response,
                Kda{inputs(in), in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(kda_backward,
                KdaBackward{inputs(in), in.tensor(), in.tensor(), in.tensor(), in.tensor(),
                            in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor(),
                            in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(kda_summary,
                KdaSummary{inputs(in), in.tensor(), in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(kda_step, KdaStep{inputs(in), in.tensor(), in.tensor(), in.tensor()})
