#include "tercet/mhc.h"

#include "bindings/python.h"

using namespace tercet;
using namespace tercet::binding;

namespace {

MhcBranch branch(Reader& in) { return {in.tensor(), in.tensor(), in.tensor()}; }

MhcPreInputs inputs(Reader& in) {
  return {in.tensor(),
          branch(in),
          in.tensor(),
          in.tensor(),
          in.tensor(),
          in.tensor(),
          in.flag(),
          in.integer(),
          in.real(),
          in.real(),
          in.real(),
          in.real(),
          in.flag() ? MhcVariant::kMegatron : MhcVariant::kDeepSeek};
}

MhcPreResults results(Reader& in) {
  return {in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.tensor()};
}

MhcPre pre(Reader& in) {
  return {
      inputs(in), results(in), in.tensor(), in.tensor(), {in.tensor(), in.tensor(), in.tensor()}};
}

MhcPreBackward pre_backward(Reader& in) {
  return {inputs(in), in.tensor(), in.tensor(), in.tensor(), results(in), in.tensor(),
          branch(in), in.tensor(), in.tensor(), in.tensor(), in.tensor()};
}

}  // namespace

TERCET_OPERATOR(mhc_post, MhcPost{in.tensor(), branch(in), in.tensor()})
TERCET_OPERATOR(mhc_post_backward,
                MhcPostBackward{in.tensor(), branch(in), in.tensor(), in.tensor(), branch(in)})

// One operator, under the name of each of its uses.
TERCET_OPERATOR(mhc_pre, pre(in))
TERCET_OPERATOR(mhc_post_pre, pre(in))
TERCET_OPERATOR(mhc_head, pre(in))
TERCET_OPERATOR(mhc_pre_backward, pre_backward(in))
TERCET_OPERATOR(mhc_post_pre_backward, pre_backward(in))
TERCET_OPERATOR(mhc_head_backward, pre_backward(in))
