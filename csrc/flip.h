// The C interface of flip's kernels. flip/kernels/twin.py states each one in plain PyTorch.
//
// The rows of example i are offsets[i] to offsets[i + 1], and owners[row] is a row's example.
// `stream` is the device's launch queue; no function waits for it. `partials` is scratch space for sums that several
// blocks share, and `parts` is how many do: any number from 1 up is correct. The CPU ignores all three.
// Every function returns 0 on success.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { FLIP_BAD_ARGUMENT = -1 };  // any other status is CUDA's
enum { FLIP_FLOAT32, FLIP_BFLOAT16 };

// Contiguous and row-major. The matrices of one call have one type, and the CPU takes only FLIP_FLOAT32.
typedef struct {
  void* data;
  int64_t rows, width, type;
} FlipMatrix;

typedef struct {
  uint32_t key[8];
  uint32_t nonce[3];
} FlipCipher;

typedef struct {
  FlipCipher cipher;
  float noise_std;  // 0 draws nothing
  float grid;       // a power of two to which gradient + noise is rounded, or 0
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
int flip_gram_norms(FlipMatrix inputs, FlipMatrix output_grads, const int64_t* offsets, int64_t examples,
                    int64_t bias,      // 1 if the layer trains one, else 0
                    double* partials,  // examples x parts x 2
                    int64_t parts, double* squared_norms, double* ceilings, void* stream);

// The same for an embedding table. Rows with `padding_id` count as zero.
int flip_embedding_norms(const int64_t* ids, FlipMatrix output_grads, const int64_t* offsets, int64_t examples,
                         int64_t padding_id,
                         double* partials,  // examples x parts x 2
                         int64_t parts, double* squared_norms, double* ceilings, void* stream);

// Each example's gradient for a LayerNorm's weight, then its bias.
int flip_layer_norm_grads(FlipMatrix inputs, const float* means, const float* inverse_deviations,
                          FlipMatrix output_grads, const int64_t* offsets, int64_t examples,
                          float* grads,  // examples x 2 width
                          void* stream);

const char* flip_status_text(int status);

// The rest is in the CUDA library only: on a CPU the twins are as fast, and may branch on values at no cost.

// Adds to `totals` an upper bound on each example's squared norm for a linear layer. The first `known` examples come
// with flip_gram_norms' results. For the others, and wherever those have cancelled, the gradient is formed on chip.
int flip_add_linear_norms(double* totals, FlipMatrix inputs, FlipMatrix output_grads, const int64_t* offsets,
                          int64_t examples, int64_t bias, const double* squared_norms, const double* ceilings,
                          int64_t known, double cancellation_limit, double gram_rounding, double sum_rounding,
                          double* partials,  // examples x parts x 2
                          int64_t parts, void* stream);

// Adds each row's squared norm to its entry of `totals`.
int flip_add_squares(double* totals, FlipMatrix grads, void* stream);

// min(1, clip_norm / (norm * inflation + 1e-6)), and 0 for a norm that is not finite.
int flip_clip_factors(const double* squared_norms, int64_t examples, double clip_norm, double inflation,
                      float* factors, void* stream);

// Multiplies each row by its example's factor, where a factor of 0 gives 0 even for NaN. The products go to `scaled`,
// and their column sums are added to `sums`; either may be null. With no `scaled`, the rows whose factor is 0 are
// cleared in the matrix itself. With no `owners`, each row has its own factor.
int flip_weigh_rows(FlipMatrix matrix, const float* factors, const int64_t* owners, void* scaled, float* sums,
                    float* partials,  // parts x width
                    int64_t parts, void* stream);

// Adds each row, times its example's factor, to its id's row of `table`. `order` lists the rows by ascending id.
int flip_add_embedding_grads(float* table, const int64_t* sorted_ids, const int64_t* order, FlipMatrix output_grads,
                             const float* factors, const int64_t* owners, int64_t padding_id,
                             float* partials,  // parts x width
                             int64_t parts, void* stream);

#ifdef __cplusplus
}
#endif
