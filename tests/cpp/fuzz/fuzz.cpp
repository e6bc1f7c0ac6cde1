#include "fuzz.h"

#include <gtest/gtest.h>
#include <sys/time.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <tuple>

namespace tercet::fuzz {
namespace {

constexpr uint64_t kUsualTrials = 1000;
constexpr int kHangSeconds = 120;  // of processor time

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return text && *text ? std::stoull(text) : otherwise;
}

// While it lives, a crash or a hang ends the process with these last words.
class Watch {
 public:
  explicit Watch(std::string_view last_words) {
    last_words_ = last_words;
    arm(speak, kHangSeconds);
  }
  ~Watch() { arm(SIG_DFL, 0); }

 private:
  static void arm(void (*handler)(int), int seconds) {
    for (const int signal : {SIGABRT, SIGFPE, SIGSEGV, SIGVTALRM}) std::signal(signal, handler);
    const itimerval timer{.it_value = {.tv_sec = seconds}};
    setitimer(ITIMER_VIRTUAL, &timer, nullptr);
  }

  static void speak(int signal) {
    std::ignore = write(STDERR_FILENO, last_words_.data(), last_words_.size());
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }

  static inline std::string_view last_words_;
};

// The message of the Error that `body` throws, if it does. Other exceptions fail the test.
std::string refusal_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    EXPECT_LT(message.find(": "), message.find(" must ")) << message;
    EXPECT_LT(message.find(" must "), message.find(", got ")) << message;
    return error.what();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "not a tercet::Error: " << error.what();
    return error.what();
  }
  return "";
}

struct Outcome {
  std::string refusal;
  bool ran = false;
  bool repeats = false;  // another run must give the same bits
  std::vector<std::string> results;
};

Outcome attempt(Recipe recipe, uint64_t seed, char garbage, bool verbose) {
  Trial trial(seed, garbage);
  const Call call = recipe(trial);
  const Options options = trial.options();
  if (verbose) std::cerr << trial.describe() << options.threads << " thread(s)\n";

  size_t bytes = 0;
  Outcome outcome{refusal_of([&] { bytes = call.plan(options).workspace_bytes; })};
  EXPECT_LT(bytes, size_t{1} << 62) << "the size of the workspace has wrapped";
  if (!outcome.refusal.empty()) {
    EXPECT_EQ(refusal_of([&] { call.run({}, options); }), outcome.refusal);
  } else if (const Workspace workspace = trial.workspace(bytes); trial.can_run()) {
    outcome.refusal = refusal_of([&] { call.run(workspace, options); });
    outcome.ran = outcome.refusal.empty();
    EXPECT_FALSE(outcome.ran && bytes > (workspace.data ? workspace.bytes : 0));
  }
  EXPECT_TRUE(trial.spoiled() || outcome.refusal.empty()) << outcome.refusal;

  outcome.repeats = trial.defines_results() && (options.deterministic || options.threads == 1);
  for (Buffer& buffer : trial.buffers()) {
    if (outcome.ran) outcome.results.push_back(buffer.take_results());
    EXPECT_TRUE(buffer.unchanged()) << "a stray write, by " << buffer.view().data;
  }
  if (testing::Test::HasFailure() && !verbose) std::cerr << trial.describe();
  return outcome;
}

std::map<std::string, Recipe>& recipes() {
  static std::map<std::string, Recipe> by_operator;
  return by_operator;
}

std::vector<std::string> operators() {
  std::vector<std::string> names;
  for (const auto& entry : recipes()) names.push_back(entry.first);
  return names;
}

using Fuzz = testing::TestWithParam<std::string>;

TEST_P(Fuzz, Survives) {
  const Recipe recipe = recipes().at(GetParam());
  const uint64_t first = setting("TERCET_FUZZ_SEED", 0);
  const uint64_t trials = setting("TERCET_FUZZ_TRIALS", kUsualTrials);
  uint64_t ran = 0, refused = 0;
  for (uint64_t seed = first; seed < first + trials; ++seed) {
    const std::string repeat =
        "To repeat: TERCET_FUZZ_SEED=" + std::to_string(seed) + " TERCET_FUZZ_TRIALS=1\n";
    const Watch watch(repeat);
    // All ones are NaN in every floating type.
    const Outcome outcome = attempt(recipe, seed, '\xff', trials == 1);
    if (outcome.ran && outcome.repeats) {
      const Outcome again = attempt(recipe, seed, '\x3a', false);
      ASSERT_TRUE(again.ran) << again.refusal << '\n' << repeat;
      for (size_t i = 0; i < outcome.results.size(); ++i) {
        EXPECT_TRUE(outcome.results[i] == again.results[i])
            << "buffer " << i << " is left unwritten, or depends on memory outside the inputs";
      }
    }
    ASSERT_FALSE(testing::Test::HasFailure()) << repeat;
    ran += outcome.ran;
    refused += !outcome.refusal.empty();
  }
  std::cout << ran << " calls ran and " << refused << " were refused, of " << trials << '\n';
  if (trials >= kUsualTrials) {
    EXPECT_GT(std::min(ran, refused), trials / 5);
  }
}

INSTANTIATE_TEST_SUITE_P(, Fuzz, testing::ValuesIn(operators()),
                         [](const auto& test) { return test.param; });

TEST(Recipes, CoverEveryOperator) {
  constexpr std::string_view kDeclaration = "void run(const ";
  for (const auto& header : std::filesystem::directory_iterator(TERCET_HEADERS)) {
    std::ifstream file(header.path());
    for (std::string line; std::getline(file, line);) {
      const size_t found = line.find(kDeclaration), start = found + kDeclaration.size();
      if (found == std::string::npos) continue;
      EXPECT_TRUE(recipes().contains(line.substr(start, line.find('&') - start))) << line;
    }
  }
}

}  // namespace

bool add_recipe(const char* name, Recipe recipe) noexcept {
  return recipes().emplace(name, recipe).second;
}

}  // namespace tercet::fuzz
