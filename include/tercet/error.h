#pragma once

#include <stdexcept>

#define TERCET_API __attribute__((visibility("default")))

namespace tercet {

// Bad arguments. Thrown before anything is written. CUDA failures are std::runtime_error.
class TERCET_API Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace tercet
