// Reads an entry point's arguments into the types of the C++ API.
//
// An operator's fields may also come frozen: as the bytes that freeze() made of an earlier call's,
// then any one tensor, from which tvm-ffi learns the stream and the allocator, and then each
// tensor's new address. Integers cross from Python in a fraction of the time that tensors take.
#pragma once

#include <tvm/ffi/c_api.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include "tercet/error.h"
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

// An argument that holds no pointer into Python but a tensor's data.
struct Field {
  int32_t type_index = kTVMFFINone;  // kTVMFFITensor for any tensor
  int64_t bits = 0;                  // of a number
  TensorView view;

  Field() = default;

  explicit Field(const TVMFFIAny& arg) : type_index(arg.type_index), bits(arg.v_int64) {
    if (type_index == kTVMFFITensor) {
      view = view_of(*TVMFFITensorGetDLTensorPtr(arg.v_obj));
    } else if (type_index == kTVMFFIDLTensorPtr) {
      view = view_of(*static_cast<const DLTensor*>(arg.v_ptr));
      type_index = kTVMFFITensor;
    }
  }
};

inline std::string freeze(std::span<const TVMFFIAny> args) {
  std::string bytes;
  for (const TVMFFIAny& arg : args) {
    const Field field(arg);
    bytes.append(reinterpret_cast<const char*>(&field), sizeof field);
  }
  return bytes;
}

// Reads arguments in order, each as the type that it initialises. Braces evaluate left to right.
class Reader {
 public:
  explicit Reader(std::span<const TVMFFIAny> args) : args_(args) {}

  // To be called where the operator's fields begin.
  void thaw_if_frozen() {
    if (!next_is(kTVMFFIBytes) && !next_is(kTVMFFIByteArrayPtr)) return;
    const TVMFFIAny& arg = next_argument();
    const TVMFFIByteArray& bytes = arg.type_index == kTVMFFIBytes
                                       ? *TVMFFIBytesGetByteArrayPtr(arg.v_obj)
                                       : *static_cast<const TVMFFIByteArray*>(arg.v_ptr);
    next_argument();
    frozen_ = {bytes.data, bytes.size};
  }

  TensorView tensor() {
    const Field field = next();
    if (field.type_index == kTVMFFINone) return {};
    if (field.type_index != kTVMFFITensor) fail("a tensor");
    device_ = field.view.device;
    return field.view;
  }

  // That of the last tensor. The operator checks that they all have the same.
  [[nodiscard]] Device device() const { return device_; }

  [[nodiscard]] bool flag_is_next() const { return next_is(kTVMFFIBool); }

  // A last argument, which may be left out.
  TensorView optional_tensor() {
    return frozen_.empty() && position_ == args_.size() ? TensorView{} : tensor();
  }

  int64_t integer() {
    const Field field = next();
    if (field.type_index != kTVMFFIInt && field.type_index != kTVMFFIBool) fail("an integer");
    return field.bits;
  }

  double real() {
    const Field field = next();
    if (field.type_index != kTVMFFIFloat) fail("a float");
    return std::bit_cast<double>(field.bits);
  }

  bool flag() { return integer() != 0; }

 private:
  [[nodiscard]] bool next_is(int32_t type_index) const {
    return position_ < args_.size() && args_[position_].type_index == type_index;
  }

  const TVMFFIAny& next_argument() {
    if (++position_ > args_.size()) fail("given");
    return args_[position_ - 1];
  }

  Field next() {
    if (frozen_.size() < sizeof(Field)) return Field(next_argument());
    Field field;
    std::memcpy(&field, frozen_.data(), sizeof field);
    frozen_.remove_prefix(sizeof field);
    if (field.type_index == kTVMFFITensor) field.view.data = next_argument().v_ptr;
    return field;
  }

  [[noreturn]] void fail(const char* need) const {
    throw Error("tercet: argument " + std::to_string(position_) + " must be " + need);
  }

  std::span<const TVMFFIAny> args_;
  size_t position_ = 0;
  std::string_view frozen_;  // the fields that are still to be read
  Device device_;
};

}  // namespace tercet::binding
