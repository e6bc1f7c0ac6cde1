// The schedule of the fused kernels. A block takes tiles of 192 queries of one head, and streams
// their rows through shared memory, 64 channels at a time:
//
//   3 x worker   64 queries each; products, and results in the place of the rows    160 registers
//   mover        one thread fills a ring of rows (7 x 24 KiB), one empties it,       32
//                and one fills a ring of the sinks' keys and values (3 x 16)
//
// The rings run on from one product and one tile into the next. The keys and values together
// outgrow shared memory, so every tile reads them anew from L2.
//
// A kernel is a Job: its parameters p, its slab, and three functions that must agree on the order
// of the stages.
//
//   for_each_row_stage(visit)     visit(source or null, target or null, step)
//   for_each_sink_stage(visit)    visit(table, step)
//   work(tile, worker)
#pragma once

#include "cuda/panel.cuh"
#include "cuda/tensor_map.cuh"
#include "sink_attention/sm90/fused.cuh"

namespace tercet::sink_attention::sm90 {

using namespace gpu;

inline constexpr int kWorkers = 3;
inline constexpr int kTileQueries = kWorkers * kPanelSide;
inline constexpr int kFusedThreads = (kWorkers + 1) * kWarpgroupThreads;
inline constexpr int kSinkPanels = kFusedSinks / kPanelSide;
inline constexpr int kRowStages = 7, kSinkStages = 3;

using RowMap = TensorMap<kTileQueries>;
using SinkMap = TensorMap<kFusedSinks>;
using Logits = Accumulator<kFusedSinks>;

// A slab's share of a tensor that has rows for all queries.
inline RowMap row_map(const Inputs& p, Slab slab, const Rows& rows, int width) {
  if (!rows || width == 0) return {};
  Rows own = rows;
  own.data = rows.at<uint16_t>({0, slab.first});
  return {own, slab.queries, p.heads, width};
}

inline SinkMap sink_map(const Inputs& p, const Rows& table, int width) {
  return {table, {p.queries.batch, p.sinks}, p.sink_heads, width};
}

struct Rings {
  Panel rows[kRowStages][kWorkers];
  Panel sinks[kSinkStages][kSinkPanels];
  Barrier rows_full[kRowStages];
  Barrier rows_done[kRowStages];   // the workers have read the stage, and left any result in it
  Barrier rows_empty[kRowStages];  // that result has gone
  Barrier sinks_full[kSinkStages], sinks_empty[kSinkStages];

  TERCET_DEVICE void init() {
    for (Barrier& full : rows_full) full.init(1);
    for (Barrier& done : rows_done) done.init(kWorkers * kWarpgroupThreads);
    for (Barrier& empty : rows_empty) empty.init(1);
    for (Barrier& full : sinks_full) full.init(1);
    for (Barrier& empty : sinks_empty) empty.init(kWorkers * kWarpgroupThreads);
  }
};

struct QueryTile {
  Slab slab;
  Token first;  // in the slab
  int head;

  static TERCET_HOST_DEVICE int count(const Inputs& p, Slab slab) {
    return slab.queries.batch * ceil_div(slab.queries.length, kTileQueries) * p.heads;
  }

  // One of a worker thread's two queries, which may lie past the end.
  [[nodiscard]] TERCET_DEVICE Token in_slab(int row) const {
    const int thread = fresh_thread();
    const int in_tile = thread / kWarpThreads * 16 + fragment_row(thread % kWarpThreads, 2 * row);
    return {first.batch, first.row + in_tile};
  }

  [[nodiscard]] TERCET_DEVICE Token query(int row) const { return slab.outside(in_slab(row)); }
  [[nodiscard]] TERCET_DEVICE bool has(int row) const {
    return in_slab(row).row < slab.queries.length;
  }

  [[nodiscard]] TERCET_DEVICE bool sees_sinks(const Inputs& p, int row) const {
    return has(row) && p.sees_sinks(query(row));
  }
};

// Blocks that run together take neighbouring heads, and so neighbouring memory.
template <class Visit>
TERCET_DEVICE void for_each_tile(const Inputs& p, Slab slab, Visit visit) {
  const int row_tiles = ceil_div(slab.queries.length, kTileQueries);
#pragma unroll 1
  for (int number = block_index(); number < QueryTile::count(p, slab); number += gridDim.x) {
    const int row_tile = number / p.heads;
    visit(QueryTile{
        slab, {row_tile / row_tiles, row_tile % row_tiles * kTileQueries}, number % p.heads});
  }
}

// Up to 64 channels, which never span both parts of a tensor.
struct Step {
  int part;
  int channel;  // in its part
  int joined;   // in both parts together
};

template <class Visit>
TERCET_DEVICE void for_each_step(Widths widths, Visit visit) {
  const int latent_end = round_up(widths.latent, kPanelSide);
#pragma unroll 1
  for (int first = 0; first < latent_end + widths.rope; first += kPanelSide) {
    const int in_rope = first - latent_end;
    visit(in_rope < 0 ? Step{0, first, first} : Step{1, in_rope, widths.latent + in_rope});
  }
}

template <class Job>
TERCET_DEVICE void load_rows(const Job& job, Rings& shared) {
  Cursor<kRowStages> stage;
  for_each_tile(job.p, job.slab, [&](const QueryTile& tile) {
    job.for_each_row_stage([&](const RowMap* source, const RowMap* /*target*/, const Step& step) {
      Barrier& full = shared.rows_full[stage.index];
      shared.rows_empty[stage.index].wait(stage.phase - 1);
      if (source) {
        source->load(shared.rows[stage.index], tile.first, tile.head, step.channel, full);
      } else {
        full.arrive();
      }
      ++stage;
    });
  });
}

template <class Job>
TERCET_DEVICE void store_rows(const Job& job, Rings& shared) {
  Cursor<kRowStages> stage;
  for_each_tile(job.p, job.slab, [&](const QueryTile& tile) {
    job.for_each_row_stage([&](const RowMap* /*source*/, const RowMap* target, const Step& step) {
      shared.rows_done[stage.index].wait(stage.phase);
      if (target) target->store(shared.rows[stage.index], tile.first, tile.head, step.channel);
      shared.rows_empty[stage.index].arrive();
      ++stage;
    });
  });
}

template <class Job>
TERCET_DEVICE void load_sinks(const Job& job, Rings& shared) {
  Cursor<kSinkStages> stage;
  for_each_tile(job.p, job.slab, [&](const QueryTile& tile) {
    const int sink_head = tile.head / job.p.group();
    job.for_each_sink_stage([&](const SinkMap& table, const Step& step) {
      shared.sinks_empty[stage.index].wait(stage.phase - 1);
      table.load(shared.sinks[stage.index], {tile.first.batch, 0}, sink_head, step.joined,
                 shared.sinks_full[stage.index]);
      ++stage;
    });
  });
}

// A worker's end of the rings.
template <class T>
class Worker {
 public:
  TERCET_DEVICE Worker(Rings& shared, int number) : shared_(shared), number_(number) {}

  // dots = rows sinks^T, over a stage of each ring for each step.
  TERCET_DEVICE void project(Logits& dots, Widths widths) {
#pragma unroll
    for (float& dot : dots) dot = 0;
    for_each_step(widths, [&](const Step&) {
      const auto sinks = across(*await_sinks());
      const auto rows = across(await_rows(rows_));
      begin(dots);
      multiply<T>(dots, rows, sinks);
      finish(dots);
      release_sinks();
      release_rows();
    });
  }

  // product = weights sinks, for one stage of the sinks.
  TERCET_DEVICE void mix(Accumulator<64>& product, RegisterPanel (&weights)[kSinkPanels]) {
    const auto sinks = down(*await_sinks());
    begin(weights[0], weights[1]);
    multiply<T, Into::kReplace>(product, weights[0], sinks);
    multiply<T>(product, weights[1], sinks + 1);
    finish(product);
    release_sinks();
  }

  // These read the present stage of the rows, and the one after it.
  TERCET_DEVICE RegisterPanel rows() { return RegisterPanel::load(await_rows(rows_)); }
  TERCET_DEVICE RegisterPanel next_rows() {
    Cursor<kRowStages> next = rows_;
    return RegisterPanel::load(await_rows(++next));
  }

  // Sends a result to the present stage's target, and moves on.
  TERCET_DEVICE void put(const RegisterPanel& result) {
    result.store(await_rows(rows_));
    fence_proxy_async();
    release_rows();
  }

 private:
  TERCET_DEVICE Panel& await_rows(Cursor<kRowStages> stage) {
    shared_.rows_full[stage.index].wait(stage.phase);
    return shared_.rows[stage.index][number_];
  }

  TERCET_DEVICE const Panel* await_sinks() {
    shared_.sinks_full[sinks_.index].wait(sinks_.phase);
    return shared_.sinks[sinks_.index];
  }

  TERCET_DEVICE void release_rows() {
    shared_.rows_done[rows_.index].arrive();
    ++rows_;
  }

  TERCET_DEVICE void release_sinks() {
    shared_.sinks_empty[sinks_.index].arrive();
    ++sinks_;
  }

  Rings& shared_;
  int number_;
  Cursor<kRowStages> rows_;
  Cursor<kSinkStages> sinks_;
};

template <class T, class Job>
__global__ void __launch_bounds__(kFusedThreads, 1) fused(const __grid_constant__ Job job) {
  constexpr int kLaunchRegisters = 128;
  auto& shared = shared_storage<Rings>();
  if (thread_index() == 0) shared.init();
  __syncthreads();
  const int role = warpgroup_index();
  if (role < kWorkers) {
    setmaxnreg<160, kLaunchRegisters>();
    Worker<T> worker(shared, role);
    for_each_tile(job.p, job.slab, [&](const QueryTile& tile) { job.work(tile, worker); });
  } else {
    setmaxnreg<32, kLaunchRegisters>();
    const int thread = thread_index() % kWarpgroupThreads;
    if (thread == 0) load_rows(job, shared);
    if (thread == kWarpThreads) store_rows(job, shared);
    if (thread == 2 * kWarpThreads) load_sinks(job, shared);
  }
}

template <class Job>
void start(const Job& job, const Launch& launch) {
  const int blocks = std::min(QueryTile::count(job.p, job.slab), launch.multiprocessors());
  with_half_type(job.p.dtype, [&]<class T>() {
    enqueue(launch, fused<T, Job>, {blocks, kFusedThreads, sizeof(Rings)}, job);
  });
}

}  // namespace tercet::sink_attention::sm90
