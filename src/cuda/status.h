#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace tercet::gpu {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("tercet: CUDA error: ") + cudaGetErrorString(status));
  }
}

}  // namespace tercet::gpu
