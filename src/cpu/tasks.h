// Runs independent tasks on OpenMP threads, each with scratch of its own.
#pragma once

#include <algorithm>
#include <atomic>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "core/launch.h"

namespace tercet::cpu {

// Calls `body(i)` for every i below `count`, in equal shares.
template <class Body>
void parallel_for(int threads, int64_t count, Body body) {
#pragma omp parallel for default(none) shared(count, body) num_threads(threads) if (count > 1)
  for (int64_t i = 0; i < count; ++i) body(i);
}

// How many of `count` items a task takes: `most`, or a half, a quarter and so on down to `least`,
// until each thread has two tasks. Only for work whose results do not depend on it.
inline int task_size(const Launch& launch, int64_t count, int least, int most) {
  int size = most;
  while (size > least && count < int64_t{2} * size * launch.threads()) size /= 2;
  return size;
}

// Fewer threads run if together they would need more scratch than this.
inline constexpr int64_t kMaxWorkerBytes = int64_t{1} << 30;

// Calls `body(worker, task)` for every task, in any order. Each thread has one
// `Worker(params, scratch)`, whose constructor only takes buffers; they start as zeros.
// While planning, this only takes the scratch.
template <class Worker, class Params, class Body>
void for_each_task(const Params& p, Launch& launch, int64_t tasks, Body body) {
  if (tasks == 0) return;
  Launch probe({}, 0);
  [[maybe_unused]] const Worker sizing(p, probe);
  const auto bytes = static_cast<int64_t>(probe.workspace_bytes());
  const int64_t affordable = std::max<int64_t>(kMaxWorkerBytes / bytes, 1);
  const int64_t threads = std::min<int64_t>({launch.threads(), tasks, affordable});
  auto* memory = launch.take<std::byte>(threads * bytes);
  if (launch.planning()) return;

  // Neighbours share keys and cache lines, so a thread takes several tasks at a time.
  const int64_t grain = std::clamp<int64_t>(tasks / (16 * threads), 1, 16);
  std::atomic<int64_t> next = 0;
  parallel_for(launch.threads(), threads, [&](int64_t thread) {
    std::byte* own = memory + thread * bytes;
    std::fill_n(own, bytes, std::byte{});
    Launch scratch({}, 0);
    scratch.begin({own, static_cast<size_t>(bytes)});
    Worker worker(p, scratch);
    for (int64_t first = next.fetch_add(grain); first < tasks; first = next.fetch_add(grain)) {
      for (int64_t task = first; task < std::min(first + grain, tasks); ++task) body(worker, task);
    }
  });
}

// Calls `worker.run(query)` for every query.
template <class Worker, class Params>
void for_each_query(const Params& p, Launch& launch) {
  for_each_task<Worker>(p, launch, p.queries.count(), [&](Worker& worker, int64_t query) {
    worker.run(p.queries[static_cast<int>(query)]);
  });
}

// While it lives, this thread's results below 1.2e-38 become zero. A peaked softmax makes many such
// subnormals, and x86 multiplies them about a hundred times slower.
class FlushSubnormals {
#ifdef __SSE__
 public:
  FlushSubnormals() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _MM_SET_FLUSH_ZERO_MODE(previous_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  unsigned previous_ = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

}  // namespace tercet::cpu
