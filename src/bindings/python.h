// The operators as apache-tvm-ffi functions. Only its C ABI is used, which is stable across its
// releases; tensors arrive through DLPack, so one binary serves every Python and PyTorch.
//
// Each entry point takes (workspace, backend, deterministic, check_values, threads) and then the
// fields of its operator's struct, in order. With None for the workspace it only plans.
#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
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
    if (arg.type_index == kTVMFFIDLTensorPtr) return view_of(*static_cast<DLTensor*>(arg.v_ptr));
    if (arg.type_index == kTVMFFITensor) return view_of(*TVMFFITensorGetDLTensorPtr(arg.v_obj));
    fail("a tensor");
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

template <class ReadOperator>
int call(Reader in, TVMFFIAny* result, ReadOperator read_operator) noexcept {
  try {
    const TensorView workspace = in.tensor();
    Options options{static_cast<Backend>(in.integer()), in.flag(), in.flag(),
                    static_cast<int>(in.integer())};
    const auto op = read_operator(in);
    if (!workspace.present()) {
      const Plan chosen = plan(op, options);
      return return_text(std::string(name(chosen.backend)) + '\n' + chosen.reason + '\n' +
                             std::to_string(chosen.workspace_bytes) + '\n' +
                             (chosen.missed_sm90 ? "missed" : ""),
                         result);
    }
    if (workspace.device.kind == Device::Kind::kCuda) {
      options.stream = TVMFFIEnvGetStream(kDLCUDA, workspace.device.index);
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
