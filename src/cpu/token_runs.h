// The passes of an operator that treats each head of each token alone, with a weight that they all
// share. A task takes a fixed run of tokens, so that the weight's gradient is summed in the same
// order on any number of threads.
#pragma once

#include "cpu/panel.h"
#include "cpu/tasks.h"

namespace tercet::cpu {

// The tokens first <= i < end, numbered through the batch.
struct TokenRun {
  int first;
  int end;
};

class TokenRuns {
 public:
  // A run has about `vectors` heads over all its tokens.
  TokenRuns(Tokens tokens, int heads, int vectors)
      : tokens_(heads ? tokens.count() : 0), length_(std::max(vectors / std::max(heads, 1), 1)) {}

  [[nodiscard]] int count() const { return ceil_div(tokens_, length_); }

  TokenRun operator[](int64_t task) const {
    const int first = static_cast<int>(task) * length_;
    return {first, std::min(first + length_, tokens_)};
  }

 private:
  int tokens_;
  int length_;
};

// Calls `worker.forward(p, run)` for every run.
template <class Worker, class Params>
void forward_in_runs(const Params& p, Launch& launch) {
  const TokenRuns runs(p.tokens, p.heads, Worker::kRunVectors);
  for_each_task<Worker>(p, launch, runs.count(),
                        [&](Worker& worker, int64_t task) { worker.forward(p, runs[task]); });
}

// Calls `worker.backward(p, run, sum)` for every run, and adds the sums into `p.d_weight`. Each
// starts as zeros. Without a weight, it is empty.
template <class Worker, class Params>
void backward_in_runs(const Params& p, Launch& launch) {
  const TokenRuns runs(p.tokens, p.heads, Worker::kRunVectors);
  const Panel sums = Panel::take(launch, runs.count(), p.weight ? p.width : 0);
  for_each_task<Worker>(p, launch, runs.count(), [&](Worker& worker, int64_t task) {
    Vector sum = sums.row(static_cast<int>(task));
    sum.setZero();
    worker.backward(p, runs[task], sum);
  });
  if (launch.planning()) return;
  Eigen::Map<Eigen::ArrayXf> total(p.d_weight, sums.columns);
  total.setZero();
  for (int task = 0; task < runs.count(); ++task) total += sums.row(task);
}

}  // namespace tercet::cpu
