// The C++ half of the CUDA runtime. runtime.cpp has the C half.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace emulator {

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& call);

}  // namespace emulator

template <class... Params, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               const Args&... args) {
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel), [&] { kernel(args...); });
}

template <class... Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params...), cudaFuncAttribute attribute,
                                 int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

template <class... Params>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void (*)(Params...),
                                                          int /*threads*/, size_t /*bytes*/) {
  *blocks = 1;
  return cudaSuccess;
}
