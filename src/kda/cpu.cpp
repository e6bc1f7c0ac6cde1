// The passes that cross a document once. A task is one value head of one document.
#include "cpu/tasks.h"
#include "kda/cpu_chunk.h"

namespace tercet::kda {
namespace {

using namespace cpu;

struct Worker {
  Chunk chunk;
  Matrix state, out, d_writes, minus_dv;

  Worker(const Inputs& p, Launch& scratch)
      : chunk(Chunk::take(p, scratch)),
        state(Matrix::take(scratch, p.key_width, p.value_width)),
        out(Matrix::take(scratch, kChunk, p.value_width)),
        d_writes(Matrix::take(scratch, kChunk, p.value_width)),
        minus_dv(Matrix::take(scratch, kChunk, p.value_width)) {}

  void forward(const Inputs& p, Span document, int head, const Rows& outputs) {
    for (int index = 0; index < chunks_in(document); ++index) {
      chunk.load(p, chunk_of(document, index), head, static_cast<bool>(outputs));
      cross(p, head, outputs);
    }
  }

  // Carries the state across the loaded chunk.
  void cross(const Inputs& p, int head, const Rows& outputs) const {
    chunk.solve(p, head, state);
    if (outputs) {
      chunk.output(state, out);
      store_tokens(outputs, p.dtype, chunk.span, head, out);
    }
    chunk.advance(state, state);
  }

  // Takes the chunk that another worker has loaded, whose values may have another width.
  void borrow(Chunk loaded) {
    loaded.residuals = chunk.residuals;
    loaded.writes = chunk.writes;
    chunk = loaded;
  }

  void start_from_identity() const {
    state.clear();
    for (int key = 0; key < state.rows; ++key) state[key][key] = 1;
  }

  // Here `state` is the state's gradient.
  void reverse(const Inputs& p, Span document, int head, const Rows& d_out) {
    for (int index = chunks_in(document) - 1; index >= 0; --index) {
      chunk.load(p, chunk_of(document, index), head, true);
      load_tokens(d_out, p.dtype, chunk.span, head, out);
      chunk.solve_reverse(out, state, d_writes, minus_dv);
      chunk.retreat(out, minus_dv, state);
    }
  }
};

// Carries the identity beside the state, so that each chunk is loaded once for both.
struct Responder {
  Worker values, keys;

  Responder(const Inputs& p, Launch& scratch)
      : values(p, scratch), keys(without_values(p), scratch) {}
};

void forward_with_response(const ForwardParams& p, Launch& launch) {
  const Inputs without = without_values(p);
  const int64_t tasks = int64_t{p.documents.count} * p.heads;
  for_each_task<Responder>(p, launch, tasks, [&](Responder& responder, int64_t task) {
    const FlushSubnormals flush;
    auto& [values, keys] = responder;
    const int document = task / p.heads, head = task % p.heads;
    const Span span = p.documents[document];
    values.state.load(p.initial, document, head);
    keys.start_from_identity();
    for (int index = 0; index < chunks_in(span); ++index) {
      values.chunk.load(p, chunk_of(span, index), head, true);
      values.cross(p, head, p.out);
      keys.borrow(values.chunk);
      keys.cross(without, head, p.response);
    }
    values.state.store(p.final, document, head);
    keys.state.store(p.transition, document, head);
  });
}

// Calls `body(worker, document, head)`, and stores the state that it leaves.
template <class Body>
void for_each_state(const Inputs& p, Launch& launch, const States& from, const States& to,
                    Body body) {
  const int64_t tasks = int64_t{p.documents.count} * p.heads;
  for_each_task<Worker>(p, launch, tasks, [&](Worker& worker, int64_t task) {
    const FlushSubnormals flush;
    const int document = task / p.heads, head = task % p.heads;
    worker.state.load(from, document, head);
    body(worker, p.documents[document], head);
    worker.state.store(to, document, head);
  });
}

}  // namespace

void forward_cpu(const ForwardParams& p, Launch& launch) {
  if (p.response || p.transition) {
    forward_with_response(p, launch);
  } else {
    for_each_state(p, launch, p.initial, p.final, [&](Worker& worker, Span document, int head) {
      worker.forward(p, document, head, p.out);
    });
  }
  if (launch.planning()) return;
  clear_padding_cpu(p.documents, token_results(p));
}

void summary_cpu(const SummaryParams& p, Launch& launch) {
  if (p.state) {
    for_each_state(p, launch, {}, p.state, [&](Worker& worker, Span document, int head) {
      worker.forward(p, document, head, {});
    });
  }
  if (p.transition) {
    const Inputs keys = without_values(p);
    for_each_state(keys, launch, {}, p.transition, [&](Worker& worker, Span document, int head) {
      worker.start_from_identity();
      worker.forward(keys, document, head, {});
    });
  }
  if (p.gradient) {
    for_each_state(p, launch, {}, p.gradient, [&](Worker& worker, Span document, int head) {
      worker.reverse(p, document, head, p.d_out);
    });
  }
}

}  // namespace tercet::kda
