// Chooses a backend for checked parameters, then plans or runs it.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <utility>

#include "core/checker.h"
#include "core/launch.h"

// A GPU backend's function, which a build without nvcc cannot link.
#if TERCET_WITH_CUDA
#define TERCET_GPU(function) function
#else
#define TERCET_GPU(function) nullptr
#endif

namespace tercet {

// A checked call, ready for any backend.
class Call {
 public:
  template <class Params>
  struct Backends {
    using Function = void (*)(const Params&, Launch&);
    Function sm90, cuda, cpu;
  };

  // `sm90_obstacle` says why the sm90 kernels cannot take these parameters, or is empty.
  template <class Params>
  Call(Checker check, const Params& params, Backends<Params> backends,
       const std::string& sm90_obstacle)
      : check_(std::move(check)) {
    choose(sm90_obstacle);
    const std::array functions = {backends.sm90, backends.cuda, backends.cpu};
    const auto function = functions.at(static_cast<size_t>(plan_.backend) - 1);
    function_ = [function, params](Launch& launch) { function(params, launch); };
  }

  [[nodiscard]] Plan plan() const;
  void run(Workspace workspace) const;

 private:
  void choose(const std::string& sm90_obstacle);

  Checker check_;
  Plan plan_;
  int multiprocessors_ = 0;
  std::function<void(Launch&)> function_;
};

// Why the sm90 kernels cannot take these operands, or attention of these widths or an indexer of
// this width with them. Empty if they can.
std::string sm90_operand_obstacle(DType dtype, std::initializer_list<Rows> operands);
std::string sm90_attention_obstacle(DType dtype, Widths widths,
                                    std::initializer_list<Rows> operands);
std::string sm90_indexer_obstacle(DType dtype, int width, std::initializer_list<Rows> operands);

}  // namespace tercet
