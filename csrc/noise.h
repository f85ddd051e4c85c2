// Gaussian noise from ChaCha20 (RFC 8439) and the Box-Muller transform.
//
// A cipher block gives five pairs of values: a pair takes two words for its radius and one for its angle.
// With one word for the radius the tail would end at 6.7 deviations, which can add more than 1e-6 to delta.
// A tile of 32 blocks is stored value-major, so that neighbouring lanes write neighbouring addresses.
#pragma once

#include <math.h>
#include <string.h>

#include "flip.h"

#ifdef __CUDACC__
#define FLIP_INLINE __device__ __forceinline__
#else
#define FLIP_INLINE inline
#endif

namespace flip {

constexpr int kPairsPerBlock = 5;
constexpr int kBlocksPerTile = 32;
constexpr int kTileSize = 2 * kPairsPerBlock * kBlocksPerTile;
// Past this the 32-bit block counter would wrap and repeat the noise.
constexpr int64_t kMostValues = (int64_t{1} << 32) * 2 * kPairsPerBlock;

// `Word` is uint32_t or a vector of them, one block to a lane.
template <int kBits, typename Word>
FLIP_INLINE Word rotate_left(Word word) {
  return (word << kBits) | (word >> (32 - kBits));
}

template <typename Word>
FLIP_INLINE void quarter_round(Word& a, Word& b, Word& c, Word& d) {
  a += b, d = rotate_left<16>(d ^ a);
  c += d, b = rotate_left<12>(b ^ c);
  a += b, d = rotate_left<8>(d ^ a);
  c += d, b = rotate_left<7>(b ^ c);
}

template <typename Word>
FLIP_INLINE void chacha20_block(const FlipCipher& cipher, Word counter, Word (&block)[16]) {
  constexpr uint32_t kConstants[4] = {0x61707865, 0x3320646e, 0x79622d32, 0x6b206574};
  Word start[16], x[16];
  for (int i = 0; i < 4; ++i) start[i] = Word{} + kConstants[i];
  for (int i = 0; i < 8; ++i) start[4 + i] = Word{} + cipher.key[i];
  start[12] = counter;
  for (int i = 0; i < 3; ++i) start[13 + i] = Word{} + cipher.nonce[i];

  for (int i = 0; i < 16; ++i) x[i] = start[i];
  for (int double_round = 0; double_round < 10; ++double_round) {
    quarter_round(x[0], x[4], x[8], x[12]);
    quarter_round(x[1], x[5], x[9], x[13]);
    quarter_round(x[2], x[6], x[10], x[14]);
    quarter_round(x[3], x[7], x[11], x[15]);
    quarter_round(x[0], x[5], x[10], x[15]);
    quarter_round(x[1], x[6], x[11], x[12]);
    quarter_round(x[2], x[7], x[8], x[13]);
    quarter_round(x[3], x[4], x[9], x[14]);
  }
  for (int i = 0; i < 16; ++i) block[i] = x[i] + start[i];
}

// The logarithm, sine and cosine below have no branches and call no library, so that loops over them vectorise.

template <typename To, typename From>
FLIP_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// x = 2^exponent * m with m within a factor sqrt(2) of 1, and ln m = 2 atanh((m - 1) / (m + 1)).
FLIP_INLINE float natural_log(float x) {
  constexpr int32_t kRootHalfBits = 0x3f3504f3;
  const int32_t shifted = same_bits<int32_t>(x) - kRootHalfBits;
  const float m = same_bits<float>((shifted & 0x007fffff) + kRootHalfBits);
  const float s = (m - 1) / (m + 1), s2 = s * s;
  const float series = 2 + s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7 + s2 * (2.f / 9))));
  return float(shifted >> 23) * 0.69314718f + s * series;
}

struct Pair {
  float first, second;
};

// Cosine and sine of turn / 2^32 of a circle, by Taylor series about the nearest quarter turn.
FLIP_INLINE Pair unit_circle(uint32_t turn) {
  const uint32_t quarter = (turn + (1u << 29)) >> 30;
  const float x = float(int32_t(turn - (quarter << 30))) * (6.2831853f * 0x1p-32f), x2 = x * x;
  const uint32_t sine =
      same_bits<uint32_t>(x * (1 + x2 * (-1.f / 6 + x2 * (1.f / 120 + x2 * (-1.f / 5040 + x2 * (1.f / 362880))))));
  const uint32_t cosine =
      same_bits<uint32_t>(1 + x2 * (-1.f / 2 + x2 * (1.f / 24 + x2 * (-1.f / 720 + x2 * (1.f / 40320)))));
  const uint32_t swap = (sine ^ cosine) & (0u - (quarter & 1));
  return {same_bits<float>(cosine ^ swap ^ ((quarter + 1) & 2) << 30),
          same_bits<float>(sine ^ swap ^ (quarter & 2) << 30)};
}

FLIP_INLINE Pair box_muller(uint32_t radius_high, uint32_t radius_low, uint32_t turn) {
  const float uniform = float(radius_high) * 0x1p-32f + (float(radius_low) + 0.5f) * 0x1p-64f;  // in (0, 1]
  const float radius = sqrtf(-2 * natural_log(uniform));
  const Pair direction = unit_circle(turn);
  return {radius * direction.first, radius * direction.second};
}

// One of the draws of flip_add_draws.
struct Draw {
  uint32_t key[8];
  float coefficient;

  FLIP_INLINE FlipCipher cipher(int64_t piece) const {
    FlipCipher cipher = {{}, {uint32_t(piece), uint32_t(piece >> 32), 0}};
    for (int i = 0; i < 8; ++i) cipher.key[i] = key[i];
    return cipher;
  }
};

struct Draws {
  Draw each[FLIP_LONGEST_LIST];
  int count;

  Draws(const uint32_t* keys, const double* coefficients, int count) : each(), count(count) {
    for (int i = 0; i < count; ++i) {
      memcpy(each[i].key, keys + 8 * i, sizeof each[i].key);
      each[i].coefficient = float(coefficients[i]);
    }
  }
};

}  // namespace flip
