// One thread takes a whole query. For each chunk of its live keys, s = q k^T, and the target is the
// mean over heads of exp(scale s - lse).
#include "attention_target/params.h"
#include "cpu/key_chunks.h"
#include "cpu/query_product.h"
#include "cpu/tasks.h"

namespace tercet::attention_target {
namespace {

using namespace cpu;

class Worker {
 public:
  Worker(const Params& p, Launch& scratch)
      : p_(p),
        chunks_(scratch, p.dtype, p.widths),
        q_times_(scratch, p.heads, p.widths.total()),
        q_(Panel::take(scratch, p.heads, p.widths.total())),
        s_(Panel::take(scratch, p.heads, kChunkKeys)),
        sum_(take_vector(scratch, kChunkKeys)) {}

  void run(Token query) {
    [[maybe_unused]] const FlushSubnormals flush;
    const float* lse = p_.lse.at<const float>(query);
    float* target = p_.target.at<float>(query);
    std::fill_n(target, p_.keys.selection.slots, 0.0F);
    Operand{p_.dtype, p_.q, p_.widths}.load(query, q_);
    q_times_.set(q_);
    chunks_.for_each(p_.keys, query, [&](const KeyChunk& chunk) {
      const Panel s = s_.left(chunk.size());
      q_times_(chunk.k, s);
      exponentiate(s, p_.scale, lse);
      auto sum = sum_.head(chunk.size());
      sum = 0;
      for (int h = 0; h < p_.heads; ++h) sum += s.row(h);
      sum /= static_cast<float>(p_.heads);
      for (int i = 0; i < chunk.size(); ++i) target[chunk.slots[i]] = sum[i];
    });
  }

 private:
  const Params& p_;
  KeyChunks chunks_;
  QueryProduct q_times_;
  Panel q_, s_;
  Vector sum_;
};

}  // namespace

void run_cpu(const Params& p, Launch& launch) {
  if (p.keys.selection.slots > 0) for_each_query<Worker>(p, launch);
}

}  // namespace tercet::attention_target
