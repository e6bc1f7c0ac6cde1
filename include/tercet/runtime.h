// How every operator is called. An operator is a struct of its tensors and settings:
//
//   const Plan plan = tercet::plan(op, options);  // checks it, picks a backend, sizes the scratch
//   tercet::run(op, {scratch, plan.workspace_bytes}, options);
//
// On a GPU, run() only queues work on options.stream: it neither allocates nor synchronises.
// Shapes in these headers are for packed input. Batched input puts B before each of them.
// A `scale` is 1 unless it is set: unlike Python's, it does not follow from the width.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "tercet/error.h"

namespace tercet {

enum class Backend : uint8_t { kAuto, kSm90, kCuda, kCpu };

struct Options {
  Backend backend = Backend::kAuto;
  bool deterministic = false;  // backward passes repeat bit for bit, as forward passes always do
  bool check_values = false;   // check offsets and indices on a GPU too, which synchronises
  int threads = 1;             // for the CPU backend
  void* stream = nullptr;      // a cudaStream_t of the tensors' device
};

struct Plan {
  Backend backend = Backend::kAuto;
  std::string reason;
  bool missed_sm90 = false;  // the card is a Hopper, but its fast kernels do not take this call
  size_t workspace_bytes = 0;
};

// Scratch memory on the tensors' device. It needs no alignment and no initial value.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

TERCET_API const char* name(Backend backend);
TERCET_API const char* version();

// The CUDA toolkit of this build, as 1000 * major + 10 * minor, or 0 if it has the CPU alone.
TERCET_API int cuda_version();

}  // namespace tercet
