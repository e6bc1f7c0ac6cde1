// The CUDA runtime for one small Hopper, whose memory is the host's and whose streams never wait.
#include "emulator/runtime.h"

#include <cstring>
#include <map>
#include <mutex>
#include <span>

#include "emulator/state.h"

namespace emulator {
namespace {

constexpr size_t kDefaultSharedBytes = size_t{48} * 1024;

std::mutex attributes_mutex;
std::map<std::pair<const void*, cudaFuncAttribute>, int> attributes;

int attribute_of(const void* kernel, cudaFuncAttribute attribute, int fallback) {
  const std::scoped_lock lock(attributes_mutex);
  const auto found = attributes.find({kernel, attribute});
  return found == attributes.end() ? fallback : found->second;
}

bool is_valid(const LaunchShape& shape, const void* kernel) {
  const auto& [grid, block, blocks, shared_bytes] = shape;
  const unsigned threads = block.x * block.y * block.z;
  const unsigned most_blocks =
      attribute_of(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 0) ? 16 : 8;
  const size_t most_bytes =
      attribute_of(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kDefaultSharedBytes);
  return threads > 0 && threads <= 1024 && shared_bytes <= most_bytes && grid.x > 0 &&
         grid.x <= INT32_MAX && grid.y > 0 && grid.y <= UINT16_MAX && grid.z > 0 &&
         grid.z <= UINT16_MAX && blocks.x * blocks.y * blocks.z <= most_blocks &&
         grid.x % blocks.x == 0 && grid.y % blocks.y == 0 && grid.z % blocks.z == 0;
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& call) {
  LaunchShape shape{config.gridDim, config.blockDim, dim3(), config.dynamicSmemBytes};
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id != cudaLaunchAttributeClusterDimension) continue;
    const auto& blocks = attribute.val.clusterDim;
    shape.cluster = dim3(blocks.x, blocks.y, blocks.z);
  }
  if (!is_valid(shape, kernel)) return cudaErrorInvalidConfiguration;
  run_grid(shape, call);
  return cudaSuccess;
}

}  // namespace emulator

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (static_cast<size_t>(value) > emulator::kMaxSharedBytes) return cudaErrorInvalidValue;
  const std::scoped_lock lock(emulator::attributes_mutex);
  emulator::attributes[{kernel, attribute}] = value;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrMultiProcessorCount, emulator::setting("TERCET_EMULATE_SMS", 4)},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, emulator::kMaxSharedBytes},
  };
  if (!known.contains(attribute)) return cudaErrorInvalidValue;
  *value = known.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {"Emulated Hopper"};
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t /*stream*/) {
  if (bytes > 0) std::memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t /*stream*/) {
  if (bytes > 0) std::memcpy(to, from, bytes);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument"
                                                : "invalid argument";
}
