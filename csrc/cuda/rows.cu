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

  __device__ __forceinline__ Strip(int block, int width)
      : group(block / pieces(width, kWidth)), first(block % pieces(width, kWidth) * kWidth), width(width) {}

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
struct LayerNorm {
  Matrix<T> inputs, output_grads;
  const float *means, *inverse_deviations;
  float* grads;  // the first example's
  bool bias;
};

template <typename T>
FLIP_KERNEL layer_norm_grads(const __grid_constant__ Jobs<LayerNorm<T>> layers, const int64_t* offsets,
                             int64_t grads_stride) {
  constexpr int kSize = Pack<T>::kSize;
  const int number = layers.own();
  const auto [inputs, output_grads, means, inverse_deviations, grads, bias] = layers.each[number];
  const Strip<T> strip(layers.block(number).number, inputs.width);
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
  strip.write_sums(weight_grad, grads + example * grads_stride);
  if (bias) strip.write_sums(bias_grad, grads + example * grads_stride + inputs.width);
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
struct Weighing {
  Matrix<T> matrix, scaled;
  float* partials;
};

// Two jobs may share a matrix. One may then clear rows that the other loads, but it makes no use of those.
template <typename T>
FLIP_KERNEL weigh_rows(const __grid_constant__ Jobs<Weighing<T>> jobs, const float* factors, const int64_t* owners,
                       int parts) {
  constexpr int kSize = Pack<T>::kSize;
  const int number = jobs.own();
  const auto [matrix, scaled, partials] = jobs.each[number];
  const Strip<T> strip(jobs.block(number).number, matrix.width);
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

struct ColumnSums {
  float* sums;
  const float* partials;
  int width;
};

FLIP_KERNEL add_column_sums(const __grid_constant__ Jobs<ColumnSums> jobs, int64_t parts) {
  const int number = jobs.own(), column = jobs.block(number).number * kLanes + lane();
  const auto [sums, partials, width] = jobs.each[number];
  float sum = 0;
#pragma unroll 8
  for (int64_t part = warp(); part < parts; part += kWarps) sum += column < width ? partials[part * width + column] : 0;
  sum = sum_across_warps(sum);
  if (warp() == 0 && column < width) sums[column] += sum;
}

}  // namespace flip

using namespace flip;

int flip_layer_norm_grads(const FlipMatrix* inputs, float* const* means, float* const* inverse_deviations,
                          const FlipMatrix* output_grads, const int64_t* biases, int64_t count, const int64_t* offsets,
                          int64_t examples, FlipMatrix grads, void* stream) {
  const auto start = [&](auto zero) {
    using T = decltype(zero);
    Jobs<LayerNorm<T>> layers = {};
    float* own = static_cast<float*>(grads.data);
    for (int i = 0; i < count; ++i) {
      layers.add({typed<T>(inputs[i]), typed<T>(output_grads[i]), means[i], inverse_deviations[i], own, biases[i] != 0},
                 Strip<T>::blocks(examples, inputs[i].width));
      own += (1 + biases[i]) * inputs[i].width;
    }
    return launch(layer_norm_grads<T>, layers.blocks(), stream, layers, offsets, grads.stride);
  };
  return with_type(start, count, {inputs, output_grads});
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

int flip_weigh_rows(const FlipMatrix* matrices, void* const* scaled, float* const* sums, int64_t count,
                    const float* factors, const int64_t* owners, float* partials, int64_t parts, void* stream) {
  const auto start = [&](auto zero) {
    using T = decltype(zero);
    Jobs<Weighing<T>> jobs = {};
    Jobs<ColumnSums> columns = {};
    for (int i = 0; i < count; ++i) {
      const Matrix<T> matrix = typed<T>(matrices[i]);
      const Matrix<T> products = {static_cast<T*>(scaled[i]), matrix.rows, matrix.width, matrix.width};
      jobs.add({matrix, products, sums[i] ? partials : nullptr}, Strip<T>::blocks(parts, matrix.width));
      if (!sums[i]) continue;
      columns.add({sums[i], partials, matrix.width}, pieces(matrix.width, kLanes));
      partials += parts * matrix.width;
    }
    if (const int status = launch(weigh_rows<T>, jobs.blocks(), stream, jobs, factors, owners, parts)) return status;
    return launch(add_column_sums, columns.blocks(), stream, columns, parts);
  };
  return with_type(start, count, {matrices});
}
