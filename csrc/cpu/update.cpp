// Noise, the optimiser step and clearing the gradient, in one pass over memory.
#include <algorithm>

#include "../step.h"
#include "simd.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#include <immintrin.h>

namespace flip {
// AVX2 has no rotation, but one by whole bytes is a single shuffle in place of three instructions.
template <int kBytes>
inline Words rotate_bytes(Words words) {
  constexpr uint32_t kOrder = 0x03020100u << 8 * kBytes | 0x03020100u >> (32 - 8 * kBytes);
  const Words shuffle = kOrder + 0x04040404u * Words{0, 1, 2, 3, 0, 1, 2, 3};
  return Words(_mm256_shuffle_epi8(__m256i(words), __m256i(shuffle)));
}
template <>
inline Words rotate_left<8>(Words words) { return rotate_bytes<1>(words); }
template <>
inline Words rotate_left<16>(Words words) { return rotate_bytes<2>(words); }
}  // namespace flip
#endif

namespace flip {
namespace {

void draw_tile(const FlipCipher& cipher, int64_t tile, float* __restrict noise) {
  alignas(64) uint32_t words[16][kBlocksPerTile];
  for (int first = 0; first < kBlocksPerTile; first += kLanes) {
    Words counter, block[16];
    for (int lane = 0; lane < kLanes; ++lane) counter[lane] = uint32_t(tile * kBlocksPerTile + first + lane);
    chacha20_block(cipher, counter, block);
    for (int i = 0; i < 16; ++i) memcpy(&words[i][first], &block[i], sizeof(Words));
  }
  for (int pair = 0; pair < kPairsPerBlock; ++pair) {
    for (int i = 0; i < kBlocksPerTile; ++i) {
      const Pair values = box_muller(words[3 * pair][i], words[3 * pair + 1][i], words[3 * pair + 2][i]);
      noise[2 * pair * kBlocksPerTile + i] = values.first;
      noise[(2 * pair + 1) * kBlocksPerTile + i] = values.second;
    }
  }
}

template <int kMoments>
void update_all(float* __restrict weights, float* __restrict gradient, float* __restrict first_moment,
                float* __restrict second_moment, int64_t count, const FlipUpdate& settings) {
#pragma omp parallel
  {
    const FlipUpdate update = settings;  // a copy, which the stores below cannot alias
    alignas(64) float noise[kTileSize] = {};
#pragma omp for schedule(static)
    for (int64_t begin = 0; begin < count; begin += kTileSize) {
      if (update.noise_std != 0) draw_tile(update.cipher, begin / kTileSize, noise);
      const int64_t end = std::min(begin + kTileSize, count);
#pragma omp simd
      for (int64_t i = begin; i < end; ++i)
        step<kMoments>(weights, gradient, first_moment, second_moment, i, noise[i - begin], update);
    }
  }
}

}  // namespace
}  // namespace flip

int flip_update(float* weights, float* gradient, float* first_moment, float* second_moment, int64_t count,
                const FlipUpdate* update, void*) {
  if (count > flip::kMostValues) return FLIP_BAD_ARGUMENT;
  const auto update_all = second_moment  ? flip::update_all<2>
                          : first_moment ? flip::update_all<1>
                                         : flip::update_all<0>;
  update_all(weights, gradient, first_moment, second_moment, count, *update);
  return 0;
}

int flip_add_draws(float* target, int64_t size, int64_t piece, const uint32_t* keys, const double* coefficients,
                   int64_t count, double noise_std, void*) {
  using namespace flip;
  if (count > FLIP_LONGEST_LIST || piece < 1 || piece > kMostValues) return FLIP_BAD_ARGUMENT;
  const Draws draws(keys, coefficients, count);
  const float deviation = noise_std;
  for (int64_t first = 0; first < size; first += piece) {
    const int64_t length = std::min(piece, size - first);
#pragma omp parallel for schedule(static)
    for (int64_t begin = 0; begin < length; begin += kTileSize) {
      alignas(64) float noise[kTileSize];
      float* values = target + first + begin;
      const int64_t filled = std::min<int64_t>(kTileSize, length - begin);
      for (int number = 0; number < draws.count; ++number) {
        draw_tile(draws.each[number].cipher(first / piece), begin / kTileSize, noise);
        const float coefficient = draws.each[number].coefficient;
#pragma omp simd
        for (int64_t i = 0; i < filled; ++i) values[i] += coefficient * (deviation * noise[i]);
      }
    }
  }
  return 0;
}
