#include "tercet/compress_kv.h"

#include "bindings/python.h"

using namespace tercet;
using namespace tercet::binding;

namespace {

CompressKvInputs inputs(Reader& in) {
  return {in.tensor(), in.tensor(), in.tensor(),  in.tensor(),
          in.tensor(), in.tensor(), in.integer(), in.flag()};
}

}  // namespace

TERCET_OPERATOR(compress_kv, CompressKv{inputs(in), in.tensor(), in.tensor()})

TERCET_OPERATOR(compress_kv_backward,
                CompressKvBackward{inputs(in), in.tensor(), in.tensor(), in.tensor(), in.tensor()})
