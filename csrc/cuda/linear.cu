// Per-example gradient norms of a linear layer with inputs A and output gradients G. Neither form writes a gradient or
// a Gram matrix to device memory: a block reduces its tiles to two numbers, and a second launch adds those up.
#include "tile.cuh"

namespace flip {

// |G^T A|^2 is the sum of (A A^T) * (G G^T). Both are symmetric, so only the lower triangle's tiles are formed.
template <typename T, int kSide>
FLIP_TILE_KERNEL(kSide) gram_partials(Matrix<T> all_inputs, Matrix<T> all_grads, const int64_t* offsets, bool bias,
                                      Partial* partials, int parts) {
  const Share share(parts);
  const Matrix<T> inputs = all_inputs.example(offsets, share.example);
  const Matrix<T> grads = all_grads.example(offsets, share.example);
  const int tiles = pieces(inputs.rows, kSide), pairs = tiles * (tiles + 1) / 2;
  if (share.part >= pairs) {
    if (threadIdx.x == 0) partials[share.example * parts + share.part] = {};
    return;
  }
  const uint32_t diagonal = Tile<T, kSide>::diagonal();
  double norm = 0, row_norms = 0;
  for (int pair = share.part; pair < pairs; pair += parts) {
    int down = 0, across = pair;
    while (across > down) across -= ++down;
    const auto input_gram = multiply<kSide, Over::kColumns, T>({inputs, down * kSide}, {inputs, across * kSide});
    const auto grad_gram = multiply<kSide, Over::kColumns, T>({grads, down * kSide}, {grads, across * kSide});
    double sum = 0;
#pragma unroll
    for (int i = 0; i < Tile<T, kSide>::kCount; ++i) {
      const float input = input_gram.entries[i], grad = grad_gram.entries[i];
      sum += (double(input) + bias) * grad;  // a bias's input is 1
      if (down == across && (diagonal >> i & 1)) row_norms += sqrtf(input + bias) * sqrtf(grad);
    }
    norm += down == across ? sum : 2 * sum;
  }
  share.report(partials, norm, row_norms);
}

// What the Gram form gave for the first `count` examples.
struct GramResults {
  const double *norms, *ceilings;
  int64_t count;
  double cancellation_limit;

  __device__ __forceinline__ bool settle(int64_t example) const {
    return example < count && !(norms[example] < cancellation_limit * ceilings[example]);
  }
};

constexpr int kProductSide = 64;

// The fused form of FlashDP (Wang et al. 2025): tiles of G^T A itself, squared where they are formed.
template <typename T>
FLIP_TILE_KERNEL(kProductSide) product_partials(Matrix<T> all_inputs, Matrix<T> all_grads, const int64_t* offsets,
                                                bool bias, GramResults gram, Partial* partials, int parts) {
  const Share share(parts);
  if (gram.settle(share.example)) return;
  const Matrix<T> inputs = all_inputs.example(offsets, share.example);
  const Matrix<T> grads = all_grads.example(offsets, share.example);
  const int across = pieces(inputs.width + bias, kProductSide), tiles = across * pieces(grads.width, kProductSide);
  double norm = 0, row_norms = 0;
  for (int tile = share.part; tile < tiles; tile += parts) {
    const auto product = multiply<kProductSide, Over::kRows, T>({grads, tile / across * kProductSide},
                                                                {inputs, tile % across * kProductSide, bias});
#pragma unroll
    for (int i = 0; i < Tile<T, kProductSide>::kCount; ++i) norm += double(product.entries[i]) * product.entries[i];
  }
  for (int row = share.part * kWarps + warp(); row < inputs.rows; row += parts * kWarps) {
    const double input = squared_row_length(inputs, row) + bias, grad = squared_row_length(grads, row);
    if (lane() == 0) row_norms += sqrt(input * grad);
  }
  share.report(partials, norm, row_norms);
}

FLIP_KERNEL add_bounds(double* totals, int64_t examples, GramResults gram, const Partial* partials, int parts,
                       double gram_rounding, double sum_rounding) {
  const int64_t example = example_of_warp();
  if (example >= examples) return;
  double norm, row_norms;
  if (gram.settle(example)) {
    norm = gram.norms[example] + gram_rounding * gram.ceilings[example];
    row_norms = sqrt(gram.ceilings[example]);
  } else {
    const Partial sum = sum_partials(partials, example, parts);
    norm = sum.norm, row_norms = sum.ceiling;
  }
  const double bound = sqrt(norm) + sum_rounding * row_norms;
  if (lane() == 0) totals[example] += bound * bound;
}

}  // namespace flip

using namespace flip;

int flip_gram_norms(FlipMatrix inputs, FlipMatrix output_grads, const int64_t* offsets, int64_t examples, int64_t bias,
                    double* scratch, int64_t parts, double* squared_norms, double* ceilings, void* stream) {
  Partial* partials = reinterpret_cast<Partial*>(scratch);
  const auto start = [&](auto inputs, auto grads) {
    using T = typename decltype(inputs)::Element;
    // Short examples would leave a large tile empty, and long ones would read their rows too often with a small one.
    const auto kernel = inputs.rows <= 32 * examples ? gram_partials<T, 32> : gram_partials<T, 64>;
    return launch(kernel, examples * parts, stream, inputs, grads, offsets, bias, partials, parts);
  };
  if (const int status = with_types(start, inputs, output_grads)) return status;
  return launch(finish_norms<true>, pieces(examples, kWarps), stream, partials, examples, parts, squared_norms,
                ceilings);
}

int flip_add_linear_norms(double* totals, FlipMatrix inputs, FlipMatrix output_grads, const int64_t* offsets,
                          int64_t examples, int64_t bias, const double* squared_norms, const double* ceilings,
                          int64_t known, double cancellation_limit, double gram_rounding, double sum_rounding,
                          double* scratch, int64_t parts, void* stream) {
  Partial* partials = reinterpret_cast<Partial*>(scratch);
  const GramResults gram = {squared_norms, ceilings, known, cancellation_limit};
  const auto start = [&](auto inputs, auto grads) {
    using T = typename decltype(inputs)::Element;
    return launch(product_partials<T>, examples * parts, stream, inputs, grads, offsets, bias, gram, partials, parts);
  };
  if (const int status = with_types(start, inputs, output_grads)) return status;
  return launch(add_bounds, pieces(examples, kWarps), stream, totals, examples, gram, partials, parts, gram_rounding,
                sum_rounding);
}
