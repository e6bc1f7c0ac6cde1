// Read before each binding file of the emulated library, which so takes CPU tensors for a GPU's.
#pragma once

#include <dlpack/dlpack.h>

#define kDLCUDA kDLCPU
