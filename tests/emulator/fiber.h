// Stacks that take turns on one OS thread. swapcontext would make a system call at every switch.
#pragma once

#include <cstddef>
#include <string>

namespace emulator {

// A stack that starts in `entry`, which must not return. Each number has its own memory.
void* new_stack(size_t number, void (*entry)());

// Suspends the caller into *from, and resumes `to`.
extern "C" void emulator_switch_stack(void** from, void* to);

// A call chain as " @offset" for each frame, which the Python side turns into source lines.
std::string trace_from(const void* frame);
std::string trace_of_stack(const void* stack);
std::string trace_of_code(const void* code);

}  // namespace emulator
