// Parameter sinks on any card: the products of products.cuh, on the portable tile.
#include "sink_attention/products.cuh"

namespace tercet::sink_attention {
namespace {

struct Tiling {
  using Tile = gpu::Tile;
  static constexpr int kRows = gpu::kTileRows;
  static constexpr int kThreads = gpu::kTileThreads;
  static constexpr int kBlocks = gpu::kTileBlocks;
  static constexpr size_t kDynamicBytes = 0;
  static constexpr bool kAligned = false;

  static TERCET_DEVICE gpu::TileStorage& storage() {
    __shared__ gpu::TileStorage shared;
    return shared;
  }
};

}  // namespace

void forward_cuda(const ForwardParams& p, Launch& launch) {
  gpu::with_float_type(p.dtype, [&]<class T>() { forward<Tiling, T>(p, launch); });
}

void backward_cuda(const BackwardParams& p, Launch& launch) {
  gpu::with_float_type(p.dtype, [&]<class T>() { backward<Tiling, T>(p, launch); });
}

}  // namespace tercet::sink_attention
