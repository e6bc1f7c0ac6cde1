#include "core/operators.h"
#include "quantize/params.h"
#include "tercet/quantize.h"

namespace tercet {

Call prepare(const QuantizeFp8& op, const Options& options) {
  using namespace quantize;
  Checker check("quantize_fp8", "x", op.x, options);
  const int length = check.queries().length;
  const int heads = check.extent("x", op.x, 2), width = check.extent("x", op.x, 1);
  const Params p{
      .dtype = check.dtype(),
      .tokens = check.queries(),
      .heads = heads,
      .width = width,
      .x = check.rows("x", op.x, check.dtype(), {length, heads, width}),
      .power_of_two = op.power_of_two,
      .values = check.rows("values", op.values, DType::kFloat8E4M3, {length, heads, width}),
      .scales = check.rows("scales", op.scales, DType::kFloat32, {length, heads}),
  };
  return {std::move(check), p, {TERCET_GPU(run_gpu), TERCET_GPU(run_gpu), run_cpu}, ""};
}

}  // namespace tercet
