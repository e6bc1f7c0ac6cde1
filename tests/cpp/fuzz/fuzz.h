// Calls an operator on drawn arguments, many times. Each call must either
//
//   throw a tercet::Error that says what is wrong, and write nothing, or
//   write every element of its outputs, from its inputs alone, and nothing else but its workspace.
//
// Valid arguments must do the second. TERCET_FUZZ_TRIALS is the number of calls for each operator,
// and TERCET_FUZZ_SEED the seed of the first. A single trial prints its tensors before it runs.
#pragma once

#include <functional>

#include "tercet/tercet.h"
#include "trial.h"

namespace tercet::fuzz {

struct Call {
  template <class Operator>
  Call(const Operator& op)
      : plan([op](const Options& options) { return tercet::plan(op, options); }),
        run([op](Workspace space, const Options& options) { tercet::run(op, space, options); }) {}

  std::function<Plan(const Options&)> plan;
  std::function<void(Workspace, const Options&)> run;
};

// Draws an operator's arguments.
using Recipe = Call (*)(Trial&);

// Makes the test Fuzz.Survives/<name>.
bool add_recipe(const char* name, Recipe recipe) noexcept;

}  // namespace tercet::fuzz
