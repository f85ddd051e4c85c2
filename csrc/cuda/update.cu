// Noise, the optimiser step and clearing the gradient, in one pass over memory.
#include "../step.h"
#include "device.cuh"

namespace flip {

static_assert(kBlocksPerTile == kLanes, "a warp draws a tile, and each of its lanes one cipher block");

// This lane's values of a tile.
__device__ __forceinline__ void draw(const FlipCipher& cipher, int64_t tile, float (&noise)[2 * kPairsPerBlock]) {
  uint32_t words[16];
  chacha20_block(cipher, uint32_t(tile * kBlocksPerTile + lane()), words);
#pragma unroll
  for (int pair = 0; pair < kPairsPerBlock; ++pair) {
    const Pair values = box_muller(words[3 * pair], words[3 * pair + 1], words[3 * pair + 2]);
    noise[2 * pair] = values.first, noise[2 * pair + 1] = values.second;
  }
}

template <int kMoments>
FLIP_KERNEL update_all(float* __restrict__ weights, float* __restrict__ gradient, float* __restrict__ first_moment,
                       float* __restrict__ second_moment, int64_t count, FlipUpdate update) {
  const int64_t tile = int64_t{blockIdx.x} * kWarps + warp();
  float noise[2 * kPairsPerBlock] = {};
  if (update.noise_std != 0) draw(update.cipher, tile, noise);
#pragma unroll
  for (int value = 0; value < 2 * kPairsPerBlock; ++value) {
    const int64_t i = tile * kTileSize + value * kBlocksPerTile + lane();
    if (i < count) step<kMoments>(weights, gradient, first_moment, second_moment, i, noise[value], update);
  }
}

// The target is read and written once, however many draws there are.
FLIP_KERNEL add_draws(float* target, int64_t size, int64_t piece, const __grid_constant__ Draws draws,
                      float noise_std) {
  const int64_t place = int64_t{blockIdx.x} * kWarps + warp(), tiles = pieces(piece, kTileSize);
  const int64_t number = place / tiles, tile = place % tiles;
  const int64_t first = number * piece + tile * kTileSize + lane();
  const int64_t end = (number + 1) * piece < size ? (number + 1) * piece : size;
  if (first >= end) return;
  float sums[2 * kPairsPerBlock], noise[2 * kPairsPerBlock];
#pragma unroll
  for (int value = 0; value < 2 * kPairsPerBlock; ++value)
    sums[value] = first + value * kBlocksPerTile < end ? target[first + value * kBlocksPerTile] : 0;
  for (int i = 0; i < draws.count; ++i) {
    draw(draws.each[i].cipher(number), tile, noise);
#pragma unroll
    for (int value = 0; value < 2 * kPairsPerBlock; ++value)
      sums[value] += draws.each[i].coefficient * (noise_std * noise[value]);
  }
#pragma unroll
  for (int value = 0; value < 2 * kPairsPerBlock; ++value)
    if (first + value * kBlocksPerTile < end) target[first + value * kBlocksPerTile] = sums[value];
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

int flip_add_draws(float* target, int64_t size, int64_t piece, const uint32_t* keys, const double* coefficients,
                   int64_t count, double noise_std, void* stream) {
  if (count > FLIP_LONGEST_LIST || piece < 1 || piece > kMostValues) return FLIP_BAD_ARGUMENT;
  const int64_t tiles = size / piece * pieces(piece, kTileSize) + pieces(size % piece, kTileSize);
  return launch(add_draws, pieces(tiles, kWarps), stream, target, size, piece, Draws(keys, coefficients, count),
                float(noise_std));
}

const char* flip_status_text(int status) {
  return status == FLIP_BAD_ARGUMENT ? "bad argument" : cudaGetErrorString(cudaError_t(status));
}
