// The operators as apache-tvm-ffi functions. Only its C ABI is used, which is stable across its
// releases; tensors arrive through DLPack, so one binary serves every Python and PyTorch.
//
// Each entry point takes (workspace, backend, deterministic, threads) and then the fields of its
// operator's struct, in order or frozen (see reader.h). The workspace is one of:
//
//   a tensor   it runs
//   False      it returns the plan
//   True       it runs in a workspace from the framework's allocator, and returns None. If there is
//              something to report, a slower backend or no memory, it returns the plan instead
#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>

#include "bindings/reader.h"
#include "core/operators.h"

namespace tercet::binding {

inline int return_text(const std::string& text, TVMFFIAny* result) {
  const TVMFFIByteArray bytes{text.data(), text.size()};
  return TVMFFIStringFromByteArray(&bytes, result);
}

// Without a native backtrace, for which tvm-ffi would first read every loaded library's symbols.
inline int return_error(std::string_view kind, std::string_view message) {
  const TVMFFIByteArray kind_bytes{kind.data(), kind.size()};
  const TVMFFIByteArray message_bytes{message.data(), message.size()}, no_backtrace{"", 0};
  TVMFFIObjectHandle error = nullptr;
  TVMFFIErrorCreate(&kind_bytes, &message_bytes, &no_backtrace, &error);
  TVMFFIErrorSetRaised(error);
  TVMFFIObjectDecRef(error);
  return -1;
}

inline int return_plan(const Plan& plan, TVMFFIAny* result) {
  return return_text(std::string(name(plan.backend)) + '\n' + plan.reason + '\n' +
                         std::to_string(plan.workspace_bytes) + '\n' +
                         (plan.missed_sm90 ? "missed" : ""),
                     result);
}

struct GiveBack {
  void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
};
using Borrowed = std::unique_ptr<DLManagedTensorVersioned, GiveBack>;

// Memory from the framework's allocator, which keeps it for work that is already queued. Null if
// there is none: Python then asks for itself, and gets the framework's own error.
inline Borrowed borrow(size_t bytes, Device device) {
  const DLDevice place{device.kind == Device::Kind::kCuda ? kDLCUDA : kDLCPU, device.index};
  auto size = static_cast<int64_t>(bytes);
  DLTensor prototype{.device = place, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
  DLManagedTensorVersioned* tensor = nullptr;
  if (const auto allocate = TVMFFIEnvGetDLPackManagedTensorAllocator()) {
    allocate(&prototype, &tensor, nullptr, [](void*, const char*, const char*) {});
  }
  return Borrowed(tensor);
}

inline bool values_are_checked() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the library never sets a variable
  const char* setting = std::getenv("TERCET_CHECK");
  return setting && *setting && std::string_view(setting) != "0";
}

template <class ReadOperator>
int call(Reader in, TVMFFIAny* result, ReadOperator read_operator) noexcept {
  try {
    const bool given = !in.flag_is_next(), borrows = !given && in.flag();
    TensorView workspace = given ? in.tensor() : TensorView{};
    Options options{static_cast<Backend>(in.integer()), in.flag(), values_are_checked(),
                    static_cast<int>(in.integer())};
    in.thaw_if_frozen();
    const auto op = read_operator(in);
    if (in.device().kind == Device::Kind::kCuda) {
      options.stream = TVMFFIEnvGetStream(kDLCUDA, in.device().index);
    }
    const Call checked = prepare(op, options);
    Borrowed borrowed;
    if (!given) {
      const Plan chosen = checked.plan();
      if (!borrows || chosen.missed_sm90) return return_plan(chosen, result);
      if (chosen.workspace_bytes > 0) {
        borrowed = borrow(chosen.workspace_bytes, in.device());
        if (!borrowed) return return_plan(chosen, result);
        workspace = view_of(borrowed->dl_tensor);
      }
    }
    checked.run({workspace.data, static_cast<size_t>(workspace.shape[0])});
    return 0;
  } catch (const Error& error) {
    return return_error("ValueError", error.what());
  } catch (const std::exception& error) {
    return return_error("RuntimeError", error.what());
  }
}

}  // namespace tercet::binding

#define TERCET_FUNCTION(name)                                                        \
  extern "C" TERCET_API int __tvm_ffi_##name(void* /*self*/,                         \
                                             [[maybe_unused]] const TVMFFIAny* args, \
                                             [[maybe_unused]] int32_t count, TVMFFIAny* result)

#define TERCET_OPERATOR(name, ...)                                  \
  TERCET_FUNCTION(name) {                                           \
    return call(Reader({args, static_cast<size_t>(count)}), result, \
                [](Reader& in) { return __VA_ARGS__; });            \
  }
