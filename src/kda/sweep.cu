// A block takes 32 columns of one head through a document or a piece. Half of its warps activate
// the next eight tokens, while the others visit the eight in shared memory.
#include "kda/sweep.cuh"
#include "kda/tokens.cuh"

namespace tercet::kda {
namespace {

using namespace gpu;

constexpr int kStaged = kBlockThreads / kWarpThreads;
static_assert(kStride % kStaged == 0);

// A thread's share of one column. It has runs of four keys, which are one load from shared memory.
template <int kWidth>
class Column {
 public:
  TERCET_DEVICE Column(const Inputs& p, const StateTile& tile)
      : index(tile.first_column + thread_index() / kColumnThreads),
        head_(tile.head),
        keys_(index < p.value_width ? p.key_width : 0) {}

  TERCET_DEVICE void load(const States& states, int number) {
    for_each([&](float& x, int key) {
      x = states && key < keys_ ? states.at(number, head_, key, index) : 0;
    });
  }

  TERCET_DEVICE void store(const States& states, int number) {
    for_each([&](float x, int key) {
      if (key < keys_) states.at(number, head_, key, index) = x;
    });
  }

  TERCET_DEVICE void set_identity() {
    for_each([&](float& x, int key) { x = key == index ? 1 : 0; });
  }

  TERCET_DEVICE void scale(const float* factors) {
    for_each([&](float& x, int key) { x *= factors[key]; });
  }

  TERCET_DEVICE void add(const float* vector, float factor) {
    for_each([&](float& x, int key) { x += factor * vector[key]; });
  }

  TERCET_DEVICE float dot(const float* vector) {
    float sum = 0;
    for_each([&](float x, int key) { sum += x * vector[key]; });
    return sum_lanes<kColumnThreads>(sum);
  }

  // Whether this thread writes the column's results.
  [[nodiscard]] TERCET_DEVICE bool leads() const {
    return keys_ > 0 && thread_index() % kColumnThreads == 0;
  }

  int index;

 private:
  template <class Visit>
  TERCET_DEVICE void for_each(Visit visit) {
    const int part = static_cast<int>(threadIdx.x % kColumnThreads);
#pragma unroll
    for (int i = 0; i < kWidth / kColumnThreads; ++i) {
      visit(own_[i], (i / 4 * kColumnThreads + part) * 4 + i % 4);
    }
  }

  int head_;
  int keys_;  // 0 in a column past the state's width
  float own_[kWidth / kColumnThreads];
};

template <int kWidth, bool kReverse>
__global__ void __launch_bounds__(2 * kBlockThreads)
    sweep_columns(const __grid_constant__ Inputs p, const __grid_constant__ TokenSweep job) {
  __shared__ StagedToken<kWidth> staged[kStaged];
  __shared__ float values[kStaged][kBlockColumns];
  const StateTile tile(p);
  const Trail& trail = job.trail;
  const Piece piece = trail.states ? job.pieces[job.first + tile.item]
                                   : Piece{tile.item, p.documents[tile.item], true, true};
  if (!piece) return;
  const Span span = piece.span;
  const int length = span.length(), stages = ceil_div(length, kStaged);
  const auto start_of = [&](int stage) {
    return (kReverse ? stages - 1 - stage : stage) * kStaged;
  };

  if (const int t = warp_index() - kStaged; t >= 0) {
    const int index = tile.first_column + lane_index();
    for (int stage = 0; stage < stages; ++stage) {
      const Token token = span[min(start_of(stage) + t, length - 1)];
      const bool given = job.values && index < p.value_width;
      const float value = given ? Vector(job.values, p.dtype, token, tile.head)[index] : 0;
      HeldToken<kWidth> held;
      held.load(p, token, tile.head, kReverse || job.out);
      __barrier_sync(0);
      staged[t].set(held);
      values[t][lane_index()] = value;
      __barrier_sync(0);
    }
    return;
  }

  Column<kWidth> column(p, tile);
  if (job.from_identity) {
    column.set_identity();
  } else if (kReverse ? piece.last : piece.first) {
    column.load(job.from, piece.document);
  } else {
    column.load(job.cuts, job.pieces.cut_at(span[kReverse ? length : 0]));
  }

  for (int stage = 0; stage < stages; ++stage) {
    const int start = start_of(stage);
    const int count = min(kStaged, length - start);
    const int edge = kReverse ? start + count : start;  // where the state stands
    if (trail.states) {
      const int number = tile.item * (job.pieces.length / kStride) + start / kStride;
      if (stage == 0 || edge % kStride == 0) column.store(trail.states, number);
    } else if (job.cuts && stage > 0 && edge % job.pieces.length == 0) {
      column.store(job.cuts, job.pieces.cut_at(span[edge]));
    }

    __barrier_sync(0);  // the last stage has been read
    __barrier_sync(0);  // this one is there

    for (int i = 0; i < count; ++i) {
      const int t = kReverse ? count - 1 - i : i;
      const StagedToken<kWidth>& token = staged[t];
      const float value = values[t][column.index % kBlockColumns];
      float residual, result;
      if constexpr (kReverse) {
        column.add(token.q, value);
        residual = column.dot(token.k);
        result = token.beta * residual;
        column.add(token.k, -result);
        column.scale(token.decay);
      } else {
        column.scale(token.decay);
        residual = value - column.dot(token.k);
        column.add(token.k, token.beta * residual);
        result = job.out ? column.dot(token.q) : 0;
      }
      if (column.leads() && job.out) {
        Vector(job.out, p.dtype, span[start + t], tile.head).set(column.index, result);
      }
      if (column.leads() && trail.states) {
        trail.residuals.at<float>({tile.item, start + t}, tile.head)[column.index] = residual;
      }
    }
  }
  if (job.to && (kReverse ? piece.first : piece.last)) column.store(job.to, piece.document);
}

__global__ void __launch_bounds__(kPassThreads)
    clear_tokens(Documents documents, Rows rows, DType dtype, int heads, int width) {
  const int64_t row = warp_in_grid();
  const Span covered = documents.covered(0);
  if (row >= documents.tokens.length || (row >= covered.start && row < covered.end)) return;
  for (int head = 0; head < heads; ++head) {
    const Vector vector(rows, dtype, {0, static_cast<int>(row)}, head);
    for (int i = lane_index(); i < width; i += kWarpThreads) vector.set(i, 0);
  }
}

}  // namespace

void sweep(const Inputs& p, const TokenSweep& job, const Launch& launch) {
  Grid grid = StateTile::grid(p, job.trail.states ? job.count : p.documents.count);
  grid.threads *= 2;
  with_padded_width(p, [&]<int kWidth>() {
    const bool reverse = job.direction == TokenSweep::Direction::kReverse;
    enqueue(launch, reverse ? sweep_columns<kWidth, true> : sweep_columns<kWidth, false>, grid, p,
            job);
  });
}

void clear_padding_gpu(const Documents& documents, std::span<const TokenResult> results,
                       const Launch& launch) {
  if (!documents.offsets) return;
  for (const auto& [rows, dtype, heads, width] : results) {
    if (!rows) continue;
    enqueue(launch, clear_tokens, warp_each(documents.tokens.length), documents, rows, dtype, heads,
            width);
  }
}

}  // namespace tercet::kda
