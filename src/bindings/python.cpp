#include "bindings/python.h"

using namespace tercet;
using namespace tercet::binding;

TERCET_FUNCTION(version) { return return_text(version(), result); }

// Only for the fields of a call that has run.
TERCET_FUNCTION(freeze) {
  const std::string frozen = freeze({args, static_cast<size_t>(count)});
  const TVMFFIByteArray bytes{frozen.data(), frozen.size()};
  return TVMFFIBytesFromByteArray(&bytes, result);
}

TERCET_FUNCTION(cuda_version) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = cuda_version();
  return 0;
}
