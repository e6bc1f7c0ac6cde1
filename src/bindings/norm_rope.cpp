#include "tercet/norm_rope.h"

#include "bindings/python.h"

using namespace tercet;
using namespace tercet::binding;

namespace {

NormRopeInputs inputs(Reader& in) {
  return {in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.flag(),
          in.real(),   in.flag(),   in.flag(),   in.flag()};
}

}  // namespace

TERCET_OPERATOR(norm_rope, NormRope{inputs(in), in.tensor()})

TERCET_OPERATOR(norm_rope_backward,
                NormRopeBackward{inputs(in), in.tensor(), in.tensor(), in.tensor()})
