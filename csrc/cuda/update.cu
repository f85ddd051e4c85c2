// Noise, the optimiser step and clearing the gradient, in one pass over memory.
#include "../step.h"
#include "device.cuh"

namespace flip {

static_assert(kBlocksPerTile == kLanes, "a warp draws a tile, and each of its lanes one cipher block");

template <int kMoments>
FLIP_KERNEL update_all(float* __restrict__ weights, float* __restrict__ gradient, float* __restrict__ first_moment,
                       float* __restrict__ second_moment, int64_t count, FlipUpdate update) {
  const int64_t tile = int64_t{blockIdx.x} * kWarps + warp();
  float noise[2 * kPairsPerBlock] = {};
  if (update.noise_std != 0) {
    uint32_t words[16];
    chacha20_block(update.cipher, uint32_t(tile * kBlocksPerTile + lane()), words);
#pragma unroll
    for (int pair = 0; pair < kPairsPerBlock; ++pair) {
      const Pair values = box_muller(words[3 * pair], words[3 * pair + 1], words[3 * pair + 2]);
      noise[2 * pair] = values.first, noise[2 * pair + 1] = values.second;
    }
  }
#pragma unroll
  for (int value = 0; value < 2 * kPairsPerBlock; ++value) {
    const int64_t i = tile * kTileSize + value * kBlocksPerTile + lane();
    if (i < count) step<kMoments>(weights, gradient, first_moment, second_moment, i, noise[value], update);
  }
}

}  // namespace flip

using namespace flip;

int flip_update(float* weights, float* gradient, float* first_moment, float* second_moment, int64_t count,
                const FlipUpdate* update, void* stream) {
  if (count > kMostValues) return FLIP_BAD_ARGUMENT;
  const auto kernel = second_moment ? update_all<2> : first_moment ? update_all<1> : update_all<0>;
  return launch(kernel, pieces(count, kWarps * kTileSize), stream, weights, gradient, first_moment, second_moment,
                count, *update);
}

const char* flip_status_text(int status) {
  return status == FLIP_BAD_ARGUMENT ? "bad argument" : cudaGetErrorString(cudaError_t(status));
}
