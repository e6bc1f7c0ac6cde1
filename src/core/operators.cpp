#include "core/operators.h"

#include "tercet/tercet.h"

namespace tercet {

#define TERCET_DEFINE(Op)                                                                 \
  Plan plan(const Op& op, const Options& options) { return prepare(op, options).plan(); } \
  void run(const Op& op, Workspace workspace, const Options& options) {                   \
    prepare(op, options).run(workspace);                                                  \
  }
TERCET_FOR_EACH_OPERATOR(TERCET_DEFINE)

}  // namespace tercet
