#include "core/dispatch.h"

#include <algorithm>
#include <optional>

#include "core/device.h"

namespace tercet {
namespace {

constexpr int kHopper = 90;
constexpr int kOldestCapability = 80;

// Whether the CPU has the instructions that the CPU backend was compiled with. This file is not.
bool cpu_is_supported() {
#ifdef TERCET_CPU_LEVEL
  return __builtin_cpu_supports(TERCET_CPU_LEVEL) != 0;
#else
  return true;
#endif
}

}  // namespace

const char* name(Backend backend) {
  constexpr std::array kNames = {"auto", "sm90", "cuda", "cpu"};
  return kNames.at(static_cast<size_t>(backend));
}

const char* version() { return TERCET_VERSION; }

std::string sm90_operand_obstacle(DType dtype, std::initializer_list<Rows> operands) {
  if (dtype == DType::kFloat32) return "sm90 needs bfloat16 or float16, got float32";
  const bool aligned =
      std::ranges::all_of(operands, [dtype](const Rows& rows) { return rows.aligned(dtype); });
  return aligned ? "" : "sm90 needs rows that start on 16 bytes";
}

std::string sm90_attention_obstacle(DType dtype, Widths widths,
                                    std::initializer_list<Rows> operands) {
  if (widths.latent != 512 || (widths.rope != 0 && widths.rope != 64)) {
    return "sm90 needs key and value widths 576/512 or 512/512, got " +
           std::to_string(widths.total()) + "/" + std::to_string(widths.latent);
  }
  return sm90_operand_obstacle(dtype, operands);
}

std::string sm90_indexer_obstacle(DType dtype, int width, std::initializer_list<Rows> operands) {
  if (width != 128) return "sm90 needs an indexer of width 128, got " + std::to_string(width);
  return sm90_operand_obstacle(dtype, operands);
}

void Call::choose(const std::string& sm90_obstacle) {
  const Backend forced = check_.options().backend;
  const Device device = check_.device();
  if (device.kind == Device::Kind::kCpu) {
    if (forced != Backend::kAuto && forced != Backend::kCpu) {
      check_.fail("backend", "be cpu for tensors on the CPU", name(forced));
    }
    if (!cpu_is_supported()) {
      check_.fail("the CPU", "support the level this build was made for (see TERCET_CPU_LEVEL)",
                  "an older one");
    }
    plan_ = {Backend::kCpu, "the tensors are on the CPU"};
    return;
  }

  if (forced == Backend::kCpu) check_.fail("backend", "be sm90 or cuda for GPU tensors", "cpu");
  const gpu::Properties card = gpu::properties(device.index);
  multiprocessors_ = card.multiprocessors;
  const auto describe_card = [&] {
    return gpu::device_name(device.index) + " (sm_" + std::to_string(card.capability) + ")";
  };
  if (card.capability < kOldestCapability) {
    check_.fail("the GPU", "be sm_80 or later", describe_card());
  }
  const bool hopper = card.capability == kHopper;
  const std::string obstacle =
      hopper ? sm90_obstacle
             : "sm90 needs a Hopper card, got sm_" + std::to_string(card.capability);
  if (forced == Backend::kSm90 && !obstacle.empty()) {
    throw Error(std::string(check_.op()) + ": backend " + obstacle);
  }
  if (forced != Backend::kAuto) {
    plan_ = {forced, "the caller chose it"};
  } else if (obstacle.empty()) {
    plan_ = {Backend::kSm90, "the card is a Hopper and its kernels take this call"};
  } else {
    plan_ = {Backend::kCuda, obstacle, hopper};
  }
}

Plan Call::plan() const {
  Launch launch(check_.options(), multiprocessors_);
  function_(launch);
  Plan plan = plan_;
  plan.workspace_bytes = launch.workspace_bytes();
  return plan;
}

void Call::run(Workspace workspace) const {
  Launch launch(check_.options(), multiprocessors_);
  function_(launch);
  const size_t given_bytes = workspace.data ? workspace.bytes : 0;
  if (given_bytes < launch.workspace_bytes()) {
    check_.fail("workspace", "hold " + std::to_string(launch.workspace_bytes()) + " bytes",
                std::to_string(given_bytes));
  }
  std::optional<gpu::DeviceGuard> guard;
  if (plan_.backend != Backend::kCpu) guard.emplace(check_.device().index);
  if (plan_.backend == Backend::kCpu || check_.options().check_values) check_.check_values();
  launch.begin(workspace);
  function_(launch);
}

}  // namespace tercet
