// Per-example norms of an embedding table's gradient, and their weighted sum.
#include "device.cuh"

namespace flip {

// Whether any of ids[first] to ids[last] is `id`. Called by the whole block.
__device__ __forceinline__ bool occurs(const int64_t* ids, int first, int last, int64_t id) {
  bool found = false;
  for (int row = first + threadIdx.x; row <= last; row += kThreads) found |= ids[row] == id;
  return __syncthreads_or(found);
}

// An id's first row in an example stands for all the rows that share it.
template <typename T>
FLIP_KERNEL embedding_partials(const int64_t* all_ids, Matrix<T> all_grads, const int64_t* offsets, int64_t padding_id,
                               Partial* partials, int parts) {
  constexpr int kSize = Pack<T>::kSize;
  const Share share(Block::of_grid(), parts);
  const Matrix<T> grads = all_grads.example(offsets, share.example);
  const int64_t* ids = all_ids + offsets[share.example];
  double norm = 0, ceiling = 0;
  for (int first = share.part; first < grads.rows; first += parts) {
    const int64_t id = ids[first];
    if (id == padding_id || occurs(ids, 0, first - 1, id)) continue;
    const int last = occurs(ids, first + 1, grads.rows - 1, id) ? grads.rows - 1 : first;
    double squares = 0;
    for (int column = threadIdx.x * kSize; column < grads.width; column += kThreads * kSize) {
      float sums[kSize] = {};
      for (int row = first; row <= last; ++row) {
        if (ids[row] != id) continue;
        const Pack<T> pack = grads.load(row, column);
#pragma unroll
        for (int i = 0; i < kSize; ++i) sums[i] += pack.get(i);
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) squares += double(sums[i]) * sums[i];
    }
    norm += squares;
    if (last == first) {
      ceiling += squares;
      continue;
    }
    double row_norms = 0;
    for (int row = first + warp(); row <= last; row += kWarps)
      if (ids[row] == id) row_norms += sqrt(squared_row_length(grads, row));
    row_norms = sum_across_warps(row_norms);
    if (threadIdx.x == 0) ceiling += row_norms * row_norms;
  }
  share.report(partials, norm, ceiling);
}

FLIP_KERNEL finish_norms(const Partial* partials, int64_t examples, int parts, double* norms, double* ceilings) {
  const int64_t example = example_of_warp();
  if (example >= examples) return;
  const Partial sum = sum_partials(partials, example, parts);
  if (lane() == 0) norms[example] = sum.norm, ceilings[example] = sum.ceiling;
}

// The rows in order of id, cut into stretches of equal length, so that one very common id still keeps many blocks busy.
// A thread takes one column of one stretch.
struct Stretches {
  const int64_t* ids;
  int64_t rows, length, padding_id;
  int width;

  __device__ __forceinline__ int64_t own() const { return blockIdx.x / pieces(width, kThreads); }
  __device__ __forceinline__ int column() const {
    return blockIdx.x % pieces(width, kThreads) * kThreads + threadIdx.x;
  }

  // Whether a stretch starts with more rows of an id that began before it.
  __device__ __forceinline__ bool continues(int64_t stretch, int64_t id) const {
    const int64_t start = stretch * length;
    return stretch > 0 && start < rows && ids[start] == id && ids[start - 1] == id;
  }
};

// Only the stretch where an id begins adds to its row of the table. The others leave their sums in `partials`.
template <typename T>
FLIP_KERNEL add_stretches(float* table, Stretches stretches, const int64_t* order, Matrix<T> grads,
                          const float* factors, const int64_t* owners, float* partials) {
  const int64_t stretch = stretches.own(), start = stretch * stretches.length;
  const int64_t end = start + stretches.length < stretches.rows ? start + stretches.length : stretches.rows;
  const int column = stretches.column(), width = stretches.width;
  if (column >= width) return;
  float sum = 0;
  for (int64_t place = start; place < end; ++place) {
    const int64_t id = stretches.ids[place], row = order[place];
    const float factor = factors[owners[row]], grad = float(grads.data[row * grads.stride + column]);
    if (factor != 0) sum = fmaf(factor, grad, sum);
    if (place + 1 < end && stretches.ids[place + 1] == id) continue;
    if (stretches.continues(stretch, id)) partials[stretch * width + column] = sum;
    else if (id != stretches.padding_id) table[id * width + column] += sum;
    sum = 0;
  }
}

FLIP_KERNEL add_continuations(float* table, Stretches stretches, const float* partials) {
  const int64_t first = stretches.own(), id = stretches.ids[first * stretches.length];
  const int column = stretches.column(), width = stretches.width;
  if (column >= width || id == stretches.padding_id) return;
  if (!stretches.continues(first, id) || stretches.continues(first - 1, id)) return;
  float sum = 0;
  for (int64_t stretch = first; stretches.continues(stretch, id); ++stretch) sum += partials[stretch * width + column];
  table[id * width + column] += sum;
}

}  // namespace flip

using namespace flip;

int flip_embedding_norms(const int64_t* ids, FlipMatrix output_grads, const int64_t* offsets, int64_t examples,
                         int64_t padding_id, double* scratch, int64_t parts, double* squared_norms, double* ceilings,
                         void* stream) {
  Partial* partials = reinterpret_cast<Partial*>(scratch);
  const auto start = [&](auto zero) {
    using T = decltype(zero);
    return launch(embedding_partials<T>, examples * parts, stream, ids, typed<T>(output_grads), offsets, padding_id,
                  partials, parts);
  };
  if (const int status = with_type(start, 1, {&output_grads})) return status;
  return launch(finish_norms, pieces(examples, kWarps), stream, partials, examples, parts, squared_norms, ceilings);
}

int flip_add_embedding_grads(float* table, const int64_t* sorted_ids, const int64_t* order, FlipMatrix output_grads,
                             const float* factors, const int64_t* owners, int64_t padding_id, float* partials,
                             int64_t parts, void* stream) {
  const int64_t rows = output_grads.rows;
  if (rows == 0) return 0;
  const Stretches stretches = {sorted_ids, rows, pieces(rows, parts), padding_id, int(output_grads.width)};
  const int64_t blocks = pieces(rows, stretches.length) * pieces(stretches.width, kThreads);
  const auto start = [&](auto zero) {
    using T = decltype(zero);
    return launch(add_stretches<T>, blocks, stream, table, stretches, order, typed<T>(output_grads), factors, owners,
                  partials);
  };
  if (const int status = with_type(start, 1, {&output_grads})) return status;
  return launch(add_continuations, blocks, stream, table, stretches, partials);
}
