#include "core/device.h"

#include <stdexcept>

#include "tercet/runtime.h"

#if TERCET_WITH_CUDA
#include <cuda_runtime_api.h>

#include "cuda/status.h"

namespace tercet {

int cuda_version() { return CUDART_VERSION; }

gpu::Properties gpu::properties(int device) {
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device));
    return value;
  };
  return {10 * attribute(cudaDevAttrComputeCapabilityMajor) +
              attribute(cudaDevAttrComputeCapabilityMinor),
          attribute(cudaDevAttrMultiProcessorCount)};
}

std::string gpu::device_name(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device));
  return properties.name;
}

void gpu::copy_to_host(void* host, const void* device, size_t bytes, void* stream) {
  auto* queue = static_cast<cudaStream_t>(stream);
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, queue));
  check(cudaStreamSynchronize(queue));
}

gpu::DeviceGuard::DeviceGuard(int device) {
  check(cudaGetDevice(&previous_));
  check(cudaSetDevice(device));  // also gives a new thread the context that the driver API needs
}

gpu::DeviceGuard::~DeviceGuard() { cudaSetDevice(previous_); }

}  // namespace tercet

#else

namespace tercet {
namespace {

[[noreturn]] void missing() {
  throw Error(
      "tercet: tensors must be on the CPU, because this build has no CUDA backend; "
      "install it again with nvcc on PATH");
}

}  // namespace

int cuda_version() { return 0; }
gpu::Properties gpu::properties(int /*device*/) { missing(); }
std::string gpu::device_name(int /*device*/) { missing(); }
void gpu::copy_to_host(void*, const void*, size_t, void*) { missing(); }
gpu::DeviceGuard::DeviceGuard(int device) : previous_(device) { missing(); }
gpu::DeviceGuard::~DeviceGuard() = default;

}  // namespace tercet

#endif
