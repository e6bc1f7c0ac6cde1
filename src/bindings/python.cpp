#include "bindings/python.h"

using namespace tercet;
using namespace tercet::binding;

TERCET_FUNCTION(version) { return return_text(version(), result); }

TERCET_FUNCTION(cuda_version) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = cuda_version();
  return 0;
}
