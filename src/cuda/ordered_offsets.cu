// The running maximum of a call's offsets, in one block. Each thread owns a run of them.
#include "core/ordered_offsets.h"
#include "cuda/launch.cuh"

namespace tercet {
namespace {

using namespace gpu;

__global__ void __launch_bounds__(kPassThreads) order_offsets(Documents given, int32_t* ordered) {
  __shared__ int tops[kPassThreads];
  const int count = given.count + 1, run = ceil_div(count, kPassThreads);
  const int first = thread_index() * run, end = min(first + run, count);
  int top = 0;
  for (int i = first; i < end; ++i) top = max(top, given.offset(i));
  tops[thread_index()] = top;
  __syncthreads();
  if (first >= end) return;
  top = 0;
  for (int thread = 0; thread < thread_index(); ++thread) top = max(top, tops[thread]);
  for (int i = first; i < end; ++i) ordered[i] = top = max(top, given.offset(i));
}

}  // namespace

Documents order_offsets_gpu(const Documents& documents, Launch& launch) {
  if (!documents.offsets) return documents;
  auto* ordered = launch.take<int32_t>(documents.count + 1);
  if (launch.planning()) return documents;
  enqueue(launch, order_offsets, {1, kPassThreads}, documents, ordered);
  return {documents.tokens, documents.count, ordered};
}

}  // namespace tercet
