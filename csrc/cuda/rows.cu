// The kernels that read each row once: LayerNorm's per-example gradients, clip factors, and weighted rows and sums.
#include <float.h>

#include "device.cuh"

namespace flip {

// A block takes a strip of columns, a pack for each lane, and its warps take turns at the rows.
template <typename T>
struct Strip {
  static constexpr int kSize = Pack<T>::kSize, kWidth = kLanes * kSize;
  int64_t group;  // of rows
  int first, width;

  static int64_t blocks(int64_t groups, int width) { return groups * pieces(width, kWidth); }

  __device__ __forceinline__ explicit Strip(int width)
      : group(blockIdx.x / pieces(width, kWidth)), first(blockIdx.x % pieces(width, kWidth) * kWidth), width(width) {}

  __device__ __forceinline__ int column() const { return first + lane() * kSize; }

  // Called by the whole block. Writes the strip's columns of `row`, each the sum of the warps' values.
  __device__ __forceinline__ void write_sums(const float (&values)[kSize], float* row) const {
    __shared__ float sums[kWarps][kWidth];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums[warp()][lane() * kSize + i] = values[i];
    __syncthreads();
    for (int i = threadIdx.x; i < kWidth && first + i < width; i += kThreads)
      row[first + i] = (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]);
  }
};

template <typename T>
FLIP_KERNEL layer_norm_grads(Matrix<T> inputs, const float* means, const float* inverse_deviations,
                             Matrix<T> output_grads, const int64_t* offsets, float* grads) {
  constexpr int kSize = Pack<T>::kSize;
  const Strip<T> strip(inputs.width);
  const int64_t example = strip.group;
  float weight_grad[kSize] = {}, bias_grad[kSize] = {};
  for (int64_t row = offsets[example] + warp(); row < offsets[example + 1]; row += kWarps) {
    const Pack<T> input = inputs.load(row, strip.column()), grad = output_grads.load(row, strip.column());
    const float mean = means[row], inverse_deviation = inverse_deviations[row];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      weight_grad[i] += grad.get(i) * (input.get(i) - mean) * inverse_deviation;
      bias_grad[i] += grad.get(i);
    }
  }
  strip.write_sums(weight_grad, grads + 2 * example * inputs.width);
  strip.write_sums(bias_grad, grads + (2 * example + 1) * inputs.width);
}

FLIP_KERNEL add_squares(double* totals, Matrix<float> grads) {
  const int64_t example = example_of_warp();
  if (example >= grads.rows) return;
  const double squares = squared_row_length(grads, example);
  if (lane() == 0) totals[example] += squares;
}

FLIP_KERNEL clip_factors(const double* squared_norms, int64_t examples, double clip_norm, double inflation,
                         float* factors) {
  const int64_t example = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (example >= examples) return;
  const double factor = clip_norm / (sqrt(squared_norms[example]) * inflation + 1e-6);
  // NaN fails the comparison. So does a subnormal factor, which could round upwards by far more than the margin.
  factors[example] = factor >= FLT_MIN ? float(fmin(factor, 1.0)) : 0;
}

template <typename T>
FLIP_KERNEL weigh_rows(Matrix<T> matrix, const float* factors, const int64_t* owners, Matrix<T> scaled, float* partials,
                       int parts) {
  constexpr int kSize = Pack<T>::kSize;
  const Strip<T> strip(matrix.width);
  float sums[kSize] = {};
  for (int64_t row = strip.group * kWarps + warp(); row < matrix.rows; row += parts * kWarps) {
    const Pack<T> pack = scaled.data || partials ? matrix.load(row, strip.column()) : Pack<T>{};
    const float factor = factors[owners ? owners[row] : row];
    Pack<T> products = {};
    if (factor != 0) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        products.put(i, factor * pack.get(i));
        sums[i] = fmaf(factor, pack.get(i), sums[i]);
      }
    }
    if (scaled.data) scaled.store(row, strip.column(), products);
    else if (factor == 0) matrix.store(row, strip.column(), products);
  }
  if (partials) strip.write_sums(sums, partials + strip.group * matrix.width);
}

FLIP_KERNEL add_column_sums(float* sums, const float* partials, int64_t parts, int width) {
  const int column = blockIdx.x * kLanes + lane();
  float sum = 0;
#pragma unroll 8
  for (int64_t part = warp(); part < parts; part += kWarps) sum += column < width ? partials[part * width + column] : 0;
  sum = sum_across_warps(sum);
  if (warp() == 0 && column < width) sums[column] += sum;
}

}  // namespace flip

using namespace flip;

int flip_layer_norm_grads(FlipMatrix inputs, const float* means, const float* inverse_deviations,
                          FlipMatrix output_grads, const int64_t* offsets, int64_t examples, float* grads,
                          void* stream) {
  const auto start = [&](auto inputs, auto output_grads) {
    using T = typename decltype(inputs)::Element;
    return launch(layer_norm_grads<T>, Strip<T>::blocks(examples, inputs.width), stream, inputs, means,
                  inverse_deviations, output_grads, offsets, grads);
  };
  return with_types(start, inputs, output_grads);
}

int flip_add_squares(double* totals, FlipMatrix grads, void* stream) {
  if (grads.type != FLIP_FLOAT32) return FLIP_BAD_ARGUMENT;
  return launch(add_squares, pieces(grads.rows, kWarps), stream, totals, typed<float>(grads));
}

int flip_clip_factors(const double* squared_norms, int64_t examples, double clip_norm, double inflation,
                      float* factors, void* stream) {
  return launch(clip_factors, pieces(examples, kThreads), stream, squared_norms, examples, clip_norm, inflation,
                factors);
}

int flip_weigh_rows(FlipMatrix matrix, const float* factors, const int64_t* owners, void* scaled, float* sums,
                    float* partials, int64_t parts, void* stream) {
  const auto start = [&](auto matrix) {
    using T = typename decltype(matrix)::Element;
    const Matrix<T> products = {static_cast<T*>(scaled), matrix.rows, matrix.width};
    return launch(weigh_rows<T>, Strip<T>::blocks(parts, matrix.width), stream, matrix, factors, owners, products,
                  sums ? partials : nullptr, parts);
  };
  const int status = with_types(start, matrix);
  if (status || !sums) return status;
  return launch(add_column_sums, pieces(matrix.width, kLanes), stream, sums, partials, parts, matrix.width);
}
