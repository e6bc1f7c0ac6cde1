// The groups of fields that the DSA operators share.
#pragma once

#include "bindings/python.h"
#include "tercet/tercet.h"

namespace tercet::binding {

inline KeyRanges ranges(Reader& in) { return {in.tensor(), in.tensor()}; }
inline KeySet key_set(Reader& in) { return {in.tensor(), in.tensor(), in.tensor(), ranges(in)}; }
inline IndexerInputs indexer(Reader& in) {
  return {in.tensor(), in.tensor(), in.tensor(), ranges(in)};
}

inline AttentionInputs attention(Reader& in) {
  return {in.tensor(), in.tensor(), key_set(in), key_set(in), in.tensor(), in.real()};
}

}  // namespace tercet::binding
