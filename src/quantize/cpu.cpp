// One thread takes a token at a time.
#include "cpu/convert.h"
#include "cpu/tasks.h"
#include "quantize/params.h"

namespace tercet::quantize {
namespace {

using namespace cpu;

class Worker {
 public:
  Worker(const Params& p, Launch& scratch) : p_(p), x_(Panel::take(scratch, p.heads, p.width)) {}

  void run(Token token) const {
    Operand{p_.dtype, {p_.x}, {p_.width}}.load(token, x_);
    const int width = p_.width;
    for (int head = 0; head < p_.heads; ++head) {
      const float* x = x_[head];
      uint32_t largest = 0;  // magnitudes are in the order of their bits, with NaN on top
      for (int i = 0; i < width; ++i) largest = std::max(largest, bits_of(std::abs(x[i])));
      const Scale scale(float_of(largest), p_.power_of_two);
      p_.scales.at<float>(token)[head] = scale.value();
      auto* values = p_.values.at<uint8_t>(token, head);
#pragma omp simd
      for (int i = 0; i < width; ++i) values[i] = Fp8::round(scale.divide(x[i])).bits;
    }
  }

 private:
  const Params& p_;
  Panel x_;
};

}  // namespace

void run_cpu(const Params& p, Launch& launch) {
  for_each_task<Worker>(p, launch, p.tokens.count(), [&](const Worker& worker, int64_t token) {
    worker.run(p.tokens[static_cast<int>(token)]);
  });
}

}  // namespace tercet::quantize
