#include "key_ranges/params.h"

namespace tercet::key_ranges {

void run_cpu(const Params& p, Launch& launch) {
  if (launch.planning()) return;
  for (int index = 0; index < p.queries.count(); ++index) write_range(p, p.queries[index]);
}

}  // namespace tercet::key_ranges
