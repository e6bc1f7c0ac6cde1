// Kimi Delta Attention. Each document and value head has an fp32 state S [K, V], and each token
// does
//
//   S' = diag(exp(g)) S,   S = S' + beta k (v - S'^T k)^T,   out = scale S^T q.
//
// Value head h uses query and key head h / (HV / H). States may have any strides but negative ones.
#pragma once

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet {

// How g becomes the log decay, with z = g + dt_bias and a = exp(a_log).
enum class KdaGate : uint8_t {
  kGiven,     // g itself
  kBounded,   // lower_bound sigmoid(a z)
  kSoftplus,  // -a softplus(z)
};

struct KdaInputs {
  TensorView q;        // bf16, fp16 or fp32 [T, H, K], with K <= 256
  TensorView k;        // as q
  TensorView v;        // as q, [T, HV, V], where H divides HV
  TensorView g;        // as q or fp32, [T, HV, K]
  TensorView beta;     // as q or fp32, [T, HV]
  TensorView a_log;    // optional, fp32 [HV]; not with a given gate
  TensorView dt_bias;  // optional, fp32 [HV * K]; likewise
  // Optional, int32 [N + 1], from 0: cuts one row into N documents. Later tokens are ignored, and
  // their results are zero. Without it each batch row is a document.
  TensorView offsets;

  double scale = 1;
  bool normalize = false;  // divides q and k by sqrt(sum of squares + 1e-6)
  KdaGate gate = KdaGate::kGiven;
  double lower_bound = -5;
  double beta_limit = 0;  // unless it is 0, beta becomes beta_limit sigmoid(beta)
};

struct Kda {
  KdaInputs inputs;
  TensorView initial_state;  // optional, fp32 [N, HV, K, V], batched or not

  TensorView out;          // output, as v
  TensorView final_state;  // optional output, as initial_state

  // Optional outputs: what a further initial state S would add. The output would gain response S,
  // and the final state transition S.
  TensorView response;    // as q, [T, HV, K]
  TensorView transition;  // fp32 [N, HV, K, K]; only with response

  // Optional output, not with response: what KdaBackward would otherwise compute again. It is 1-D
  // in the type of v and starts on 16 bytes. If v takes n bytes, it takes 3 n + min(n, 32 MiB).
  // Only sm90 fills or reads it, so a GPU call of that backend's types and widths may not avoid
  // sm90, through Options or through rows that do not start on 16 bytes.
  TensorView saved;
};

// Needs nothing from the forward pass, and always repeats bit for bit.
struct KdaBackward {
  KdaInputs inputs;
  TensorView initial_state;
  TensorView d_out;
  TensorView d_final_state;  // optional

  // Optional, only read: from a Kda with the same inputs and initial state on the same device.
  TensorView saved;

  // Outputs, each present exactly when its input is, and of the same shape and type.
  TensorView d_q, d_k, d_v, d_g, d_beta, d_a_log, d_dt_bias;
  TensorView d_initial_state;  // optional output, with or without initial_state
};

// Each document as a map of its state:
//
//   final_state = transition initial_state + state
//   d_initial_state = transition^T d_final_state + gradient
//
// q, v and d_out may be absent unless a result needs them.
struct KdaSummary {
  KdaInputs inputs;
  TensorView d_out;

  TensorView state;       // optional output, fp32 [N, HV, K, V]; needs v
  TensorView transition;  // optional output, fp32 [N, HV, K, K]
  TensorView gradient;    // optional output, as state; needs q and d_out
};

// One token of each of N sequences, for decoding. The inputs have N in place of T, and no offsets.
struct KdaStep {
  KdaInputs inputs;
  TensorView state;  // fp32 [N, HV, K, V]

  TensorView out;         // output, as v
  TensorView next_state;  // output, as state; it may be the same view
};

TERCET_API Plan plan(const Kda& op, const Options& options = {});
TERCET_API void run(const Kda& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const KdaBackward& op, const Options& options = {});
TERCET_API void run(const KdaBackward& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const KdaSummary& op, const Options& options = {});
TERCET_API void run(const KdaSummary& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const KdaStep& op, const Options& options = {});
TERCET_API void run(const KdaStep& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
