// The operators as apache-tvm-ffi functions. Only its C ABI is used, which is stable across its
// releases; tensors arrive through DLPack, so one binary serves every Python and PyTorch.
//
// Each entry point takes (workspace, backend, deterministic, check_values, threads) and then the
// fields of its operator's struct, in order. The workspace is one of:
//
//   a tensor   it runs
//   False      it returns the plan
//   True       it runs in a workspace from the framework's allocator, and returns None. If there is
//              something to report, a slower backend or no memory, it returns the plan instead
#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet::binding {

inline DType dtype_of(DLDataType type) {
  const auto is = [type](int code, int bits) {
    return type.code == code && type.bits == bits && type.lanes == 1;
  };
  if (is(kDLFloat, 32)) return DType::kFloat32;
  if (is(kDLBfloat, 16)) return DType::kBFloat16;
  if (is(kDLFloat, 16)) return DType::kFloat16;
  if (is(kDLFloat8_e4m3fn, 8)) return DType::kFloat8E4M3;
  if (is(kDLInt, 32)) return DType::kInt32;
  if (is(kDLInt, 64)) return DType::kInt64;
  return is(kDLFloat, 64) ? DType::kFloat64 : DType::kOther;
}

// PyTorch calls AMD's GPUs cuda too, so they get this far.
inline Device device_of(DLDevice device) {
  if (device.device_type == kDLCUDA) return {Device::Kind::kCuda, device.device_id};
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  throw Error("tercet: tensors must be on the CPU or an NVIDIA GPU, got DLPack's device type " +
              std::to_string(device.device_type));
}

inline TensorView view_of(const DLTensor& tensor) {
  TensorView view{static_cast<std::byte*>(tensor.data) + tensor.byte_offset, dtype_of(tensor.dtype),
                  device_of(tensor.device), tensor.ndim};
  int64_t contiguous_stride = 1;
  for (int dim = std::min(tensor.ndim, TensorView::kMaxRank) - 1; dim >= 0; --dim) {
    view.shape[dim] = tensor.shape[dim];
    view.strides[dim] = tensor.strides ? tensor.strides[dim] : contiguous_stride;
    contiguous_stride *= tensor.shape[dim];
  }
  return view;
}

// Reads arguments in order, each as the type that it initialises. Braces evaluate left to right.
class Reader {
 public:
  explicit Reader(std::span<const TVMFFIAny> args) : args_(args) {}

  TensorView tensor() {
    const TVMFFIAny& arg = next();
    if (arg.type_index == kTVMFFINone) return {};
    const bool is_pointer = arg.type_index == kTVMFFIDLTensorPtr;
    if (!is_pointer && arg.type_index != kTVMFFITensor) fail("a tensor");
    const DLTensor& given =
        is_pointer ? *static_cast<DLTensor*>(arg.v_ptr) : *TVMFFITensorGetDLTensorPtr(arg.v_obj);
    device_ = given.device;
    return view_of(given);
  }

  // That of the last tensor. The operator checks that they all have the same.
  [[nodiscard]] DLDevice device() const { return device_; }

  [[nodiscard]] bool flag_is_next() const {
    return position_ < args_.size() && args_[position_].type_index == kTVMFFIBool;
  }

  // A last argument, which may be left out.
  TensorView optional_tensor() { return position_ < args_.size() ? tensor() : TensorView{}; }

  int64_t integer() {
    const TVMFFIAny& arg = next();
    if (arg.type_index != kTVMFFIInt && arg.type_index != kTVMFFIBool) fail("an integer");
    return arg.v_int64;
  }

  double real() {
    const TVMFFIAny& arg = next();
    if (arg.type_index != kTVMFFIFloat) fail("a float");
    return arg.v_float64;
  }

  bool flag() { return integer() != 0; }

 private:
  const TVMFFIAny& next() {
    if (++position_ > args_.size()) fail("given");
    return args_[position_ - 1];
  }

  [[noreturn]] void fail(const char* need) const {
    throw Error("tercet: argument " + std::to_string(position_) + " must be " + need);
  }

  std::span<const TVMFFIAny> args_;
  size_t position_ = 0;
  DLDevice device_{kDLCPU, 0};
};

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
inline Borrowed borrow(size_t bytes, DLDevice device) {
  auto size = static_cast<int64_t>(bytes);
  DLTensor prototype{.device = device, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
  DLManagedTensorVersioned* tensor = nullptr;
  if (const auto allocate = TVMFFIEnvGetDLPackManagedTensorAllocator()) {
    allocate(&prototype, &tensor, nullptr, [](void*, const char*, const char*) {});
  }
  return Borrowed(tensor);
}

template <class ReadOperator>
int call(Reader in, TVMFFIAny* result, ReadOperator read_operator) noexcept {
  try {
    const bool given = !in.flag_is_next(), borrows = !given && in.flag();
    TensorView workspace = given ? in.tensor() : TensorView{};
    Options options{static_cast<Backend>(in.integer()), in.flag(), in.flag(),
                    static_cast<int>(in.integer())};
    const auto op = read_operator(in);
    Borrowed borrowed;
    if (!given) {
      const Plan chosen = plan(op, options);
      if (!borrows || chosen.missed_sm90) return return_plan(chosen, result);
      if (chosen.workspace_bytes > 0) {
        borrowed = borrow(chosen.workspace_bytes, in.device());
        if (!borrowed) return return_plan(chosen, result);
        workspace = view_of(borrowed->dl_tensor);
      }
    }
    if (in.device().device_type == kDLCUDA) {
      options.stream = TVMFFIEnvGetStream(kDLCUDA, in.device().device_id);
    }
    run(op, {workspace.data, static_cast<size_t>(workspace.shape[0])}, options);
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
