// What the CPU kernels share: vectors as wide as the instruction set that they are compiled for, and a matrix's rows.
#pragma once

#include <stdint.h>
#include <string.h>

#include "../flip.h"

namespace flip {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

inline Floats load(const float* from) {
  Floats values;
  memcpy(&values, from, sizeof values);
  return values;
}

inline float sum_lanes(Floats values) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  memcpy(parts, &values, sizeof values);
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

inline bool fits(FlipMatrix matrix, int64_t rows) { return matrix.type == FLIP_FLOAT32 && matrix.rows == rows; }

inline float* row_of(FlipMatrix matrix, int64_t row) { return static_cast<float*>(matrix.data) + row * matrix.stride; }

}  // namespace flip
