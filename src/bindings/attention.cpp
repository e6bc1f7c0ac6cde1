#include "bindings/dsa.h"

using namespace tercet;
using namespace tercet::binding;

namespace {

// `delta` comes after the gradients.
SparseAttentionBackward backward(Reader& in) {
  SparseAttentionBackward op{attention(in), in.tensor(), in.tensor(), in.tensor(), in.tensor()};
  for (TensorView* field :
       {&op.d_q, &op.d_q_rope, &op.d_kv, &op.d_k_rope, &op.d_extra_kv, &op.d_extra_k_rope,
        &op.d_sinks, &op.delta, &op.probabilities, &op.extra_probabilities}) {
    *field = in.tensor();
  }
  return op;
}

}  // namespace

TERCET_OPERATOR(sparse_attention,
                SparseAttention{attention(in), in.tensor(), in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(sparse_attention_backward, backward(in))

TERCET_OPERATOR(attention_target, AttentionTarget{in.tensor(), in.tensor(), key_set(in),
                                                  in.tensor(), in.real(), in.tensor()})
