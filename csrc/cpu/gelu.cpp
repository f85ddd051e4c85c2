// GELU's gradient, which takes torch several times as long as GELU itself.
#include <cmath>

#include "simd.h"

namespace flip {
namespace {

// The normal distribution function plus x times its density. The tail is Abramowitz and Stegun's 26.2.17, which is
// within 1e-7 and shares the density's exponential.
inline float gelu_slope(float x) {
  const float density = 0.39894228f * exponential(-0.5f * x * x), t = 1 / (1 + 0.2316419f * std::fabs(x));
  const float series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  return 0.5f + std::copysign(0.5f - density * t * series, x) + x * density;
}

}  // namespace
}  // namespace flip

int flip_gelu_backward(const float* inputs, const float* output_grads, int64_t count, float* input_grads, void*) {
#pragma omp parallel for simd schedule(static)
  for (int64_t i = 0; i < count; ++i) input_grads[i] = output_grads[i] * flip::gelu_slope(inputs[i]);
  return 0;
}
