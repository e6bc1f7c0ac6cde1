// The little that the core needs from CUDA. Without nvcc, each of these reports what is missing.
#pragma once

#include <cstddef>
#include <string>

namespace tercet::gpu {

struct Properties {
  int capability = 0;  // 10 * major + minor
  int multiprocessors = 0;
};

Properties properties(int device);
std::string device_name(int device);

// Waits for the stream.
void copy_to_host(void* host, const void* device, size_t bytes, void* stream);

// Makes a device current for the guard's lifetime.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = 0;
};

}  // namespace tercet::gpu
