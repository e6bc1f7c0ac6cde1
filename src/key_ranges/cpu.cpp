#include "key_ranges/params.h"

namespace tercet::key_ranges {

void run_cpu(const Params& p, Launch& launch) {
  if (launch.planning()) return;
  for (int query = 0; query < p.queries; ++query) write_range(p, query);
}

}  // namespace tercet::key_ranges
