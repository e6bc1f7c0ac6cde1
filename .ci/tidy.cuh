// Intrinsics that nvcc declares and clang does not. clang-tidy reads this before each CUDA file.
#pragma once
#pragma clang system_header

template <class T>
__device__ void __stcs(T* address, T value);
template <class T>
__device__ void __stcg(T* address, T value);
