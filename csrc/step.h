// The optimiser's step for one coordinate, the same on every device.
#pragma once

#include "noise.h"

namespace flip {

template <int kMoments>
FLIP_INLINE void step(float* weights, float* gradient, float* first_moment, float* second_moment, int64_t i,
                      float standard_normal, const FlipUpdate& update) {
  // Floats next to `shift` are one grid step apart, so adding it and taking it off again rounds to the grid.
  const float shift = 0x1.8p23f * update.grid, sum = gradient[i] + update.noise_std * standard_normal;
  const float noisy = (sum + shift - shift) * update.gradient_scale;
  float direction = noisy;
  if constexpr (kMoments >= 1) {
    direction = first_moment[i] = update.first_decay * first_moment[i] + update.first_gain * noisy;
  }
  if constexpr (kMoments == 2) {
    second_moment[i] = update.second_decay * second_moment[i] + update.second_gain * noisy * noisy;
    direction /= sqrtf(second_moment[i] * update.second_correction) + update.stabiliser;
  }
  weights[i] = update.weight_scale * weights[i] - update.step_size * direction;
  gradient[i] = 0;
}

}  // namespace flip
