// The twin of src/cuda/flags.cuh.
#pragma once

namespace tercet::gpu {

inline void count_up(int* counter) { ++*counter; }
inline int read_count(const int* counter) { return *counter; }

}  // namespace tercet::gpu
