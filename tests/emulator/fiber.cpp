#include "emulator/fiber.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>
#include <vector>

asm(R"(
  .pushsection .text
  .globl emulator_switch_stack
  .hidden emulator_switch_stack
emulator_switch_stack:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr size_t kStackBytes = size_t{256} * 1024;
constexpr size_t kPageBytes = 4096;
constexpr int kSavedRegisters = 6;

struct Frame {
  const Frame* caller;
  const char* return_address;
};

}  // namespace

void* new_stack(size_t number, void (*entry)()) {
  static std::vector<std::byte*> stacks;
  while (stacks.size() <= number) {
    void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory, kPageBytes, PROT_NONE);
    stacks.push_back(static_cast<std::byte*>(memory));
  }
  const size_t stagger = number % 32 * 128;  // or all lanes would share one cache set
  auto** top = reinterpret_cast<void**>(stacks[number] + kStackBytes - stagger);
  top[-1] = nullptr;  // entry's return address
  top[-2] = reinterpret_cast<void*>(entry);
  std::fill_n(top - 2 - kSavedRegisters, kSavedRegisters, nullptr);
  return static_cast<void*>(top - 2 - kSavedRegisters);
}

std::string trace_of_code(const void* code) {
  Dl_info own{}, found{};
  dladdr(reinterpret_cast<void*>(&new_stack), &own);
  if (!dladdr(code, &found) || found.dli_fbase != own.dli_fbase) return "";
  return " @" + std::to_string(static_cast<const char*>(code) - static_cast<char*>(own.dli_fbase));
}

std::string trace_from(const void* frame) {
  std::string trace;
  for (const auto* at = static_cast<const Frame*>(frame); at->return_address; at = at->caller) {
    trace += trace_of_code(at->return_address - 1);
    const auto step = reinterpret_cast<uintptr_t>(at->caller) - reinterpret_cast<uintptr_t>(at);
    if (step == 0 || step > kStackBytes) break;
  }
  return trace;
}

std::string trace_of_stack(const void* stack) {
  return trace_from(static_cast<const std::byte*>(stack) + (kSavedRegisters - 1) * sizeof(void*));
}

}  // namespace emulator
