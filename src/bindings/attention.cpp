#include "bindings/dsa.h"

using namespace tercet;
using namespace tercet::binding;

TERCET_OPERATOR(sparse_attention,
                SparseAttention{attention(in), in.tensor(), in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(sparse_attention_backward,
                SparseAttentionBackward{attention(in), in.tensor(), in.tensor(), in.tensor(),
                                        in.tensor(), in.tensor(), in.tensor(), in.tensor(),
                                        in.tensor(), in.tensor(), in.tensor(), in.tensor(),
                                        in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(attention_target, AttentionTarget{in.tensor(), in.tensor(), key_set(in),
                                                  in.tensor(), in.real(), in.tensor()})
