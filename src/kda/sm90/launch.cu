#include "kda/params.h"
#include "tercet/error.h"

namespace tercet::kda {

void forward_sm90(const ForwardParams&, Launch&) { throw Error("kda: no sm90 kernel yet"); }
void backward_sm90(const BackwardParams&, Launch&) { throw Error("kda: no sm90 kernel yet"); }
void summary_sm90(const SummaryParams&, Launch&) { throw Error("kda: no sm90 kernel yet"); }

}  // namespace tercet::kda
