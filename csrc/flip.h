// The C interface of flip's kernels. flip/kernels/twin.py states each one in plain PyTorch.
//
// Matrices are contiguous and row-major. The rows of example i are offsets[i] to offsets[i + 1].
// `stream` is the device's launch queue, ignored on the CPU. Every function returns 0 on success.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  uint32_t key[8];
  uint32_t nonce[3];
} FlipCipher;

typedef struct {
  FlipCipher cipher;
  float noise_std;  // 0 draws nothing
  float gradient_scale;
  float weight_scale;
  float step_size;
  float first_decay;
  float first_gain;
  float second_decay;
  float second_gain;
  float second_correction;
  float stabiliser;
} FlipUpdate;

// Adds noise to the gradient, takes one optimiser step and clears the gradient, in one pass.
// Plain SGD passes no moments, SGD with momentum the first, Adam both.
int flip_update(float* weights, float* gradient, float* first_moment, float* second_moment, int64_t count,
                const FlipUpdate* update, void* stream);

// Each example's squared gradient norm for a linear layer, from two Gram matrices.
// `ceilings` is what that norm would be if no two rows cancelled.
int flip_gram_norms(const float* inputs,        // rows x input_width
                    const float* output_grads,  // rows x output_width
                    const int64_t* offsets, int64_t examples, int64_t input_width, int64_t output_width,
                    int64_t bias,  // 1 if the layer trains one, else 0
                    double* squared_norms, double* ceilings, void* stream);

// The same for an embedding table. Rows with `padding_id` count as zero.
int flip_embedding_norms(const int64_t* ids,         // rows
                         const float* output_grads,  // rows x width
                         const int64_t* offsets, int64_t examples, int64_t width, int64_t padding_id,
                         double* squared_norms, double* ceilings, void* stream);

// Each example's gradient for a LayerNorm's weight, then its bias.
int flip_layer_norm_grads(const float* inputs,              // rows x width
                          const float* means,               // rows
                          const float* inverse_deviations,  // rows
                          const float* output_grads,        // rows x width
                          const int64_t* offsets, int64_t examples, int64_t width,
                          float* grads,  // examples x 2 width
                          void* stream);

#ifdef __cplusplus
}
#endif
