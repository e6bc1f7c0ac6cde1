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

// `saved` comes last, as in the forward.
KdaBackward backward(Reader& in) {
  KdaBackward op{inputs(in), in.tensor(), in.tensor(), in.tensor()};
  for (TensorView* field : {&op.d_q, &op.d_k, &op.d_v, &op.d_g, &op.d_beta, &op.d_a_log,
                            &op.d_dt_bias, &op.d_initial_state}) {
    *field = in.tensor();
  }
  op.saved = in.optional_tensor();
  return op;
}

}  // namespace

TERCET_OPERATOR(kda, Kda{.inputs = inputs(in),
                         .initial_state = in.tensor(),
                         .out = in.tensor(),
                         .final_state = in.tensor(),
                         .saved = in.optional_tensor()})

TERCET_OPERATOR(kda_response,
                Kda{inputs(in), in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(kda_backward, backward(in))

TERCET_OPERATOR(kda_summary,
                KdaSummary{inputs(in), in.tensor(), in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(kda_step, KdaStep{inputs(in), in.tensor(), in.tensor(), in.tensor()})
