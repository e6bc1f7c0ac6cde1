// A GPU's offsets go unchecked. Falling ones would give a token to two documents, whose blocks
// would race, and would hide other documents from a bisection, whose results would stay unwritten.
#pragma once

#include "core/documents.h"
#include "core/launch.h"

namespace tercet {

// The documents with a copy of their offsets, in which each is at least those before it.
Documents order_offsets_gpu(const Documents& documents, Launch& launch);

// A GPU backend's function, made to give a defined result for any offsets.
template <auto kFunction, class Params>
void with_ordered_offsets(const Params& p, Launch& launch) {
  Params ordered = p;
  ordered.documents = order_offsets_gpu(p.documents, launch);
  kFunction(ordered, launch);
}

}  // namespace tercet
