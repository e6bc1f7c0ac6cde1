// Which keys each query takes. Every backend reads masks and index lists through these types, which
// clamp them: no value in a mask or list can lead outside the key tensor.
#pragma once

#include "core/rows.h"

namespace tercet {

// One query's keys, as numbered slots.
struct KeyList {
  const int32_t* indices;  // null: slot i is key start + i
  int start;
  int end;
  int slots;

  // The key in a slot, or -1 if the slot is dead or past the last.
  TERCET_HOST_DEVICE int operator[](int slot) const { return filter(fetch(slot)); }

  // The same in two steps, so that a kernel can work while the load is in flight.
  [[nodiscard]] TERCET_HOST_DEVICE int fetch(int slot) const {
    if (slot >= slots) return -1;
    return indices ? indices[slot] : start + slot;
  }
  [[nodiscard]] TERCET_HOST_DEVICE int filter(int key) const {
    return start <= key && key < end ? key : -1;
  }
};

struct Selection {
  int keys = 0;  // in each batch row
  Rows start;    // int32; absent if every key is visible
  Rows end;
  bool listed = false;
  Rows indices;  // int32
  int slots = 0;

  TERCET_HOST_DEVICE KeyList operator[](Token query) const {
    const int first = start ? clamped(*start.at<const int32_t>(query), 0, keys) : 0;
    const int last = end ? clamped(*end.at<const int32_t>(query), first, keys) : keys;
    if (!listed) return {nullptr, first, last, last - first};
    return {indices.at<const int32_t>(query), first, last, slots};
  }
};

// A key tensor and the choice from it. An absent set has no keys.
struct KeySetParams {
  SplitRows rows;
  Selection selection;
};

}  // namespace tercet
