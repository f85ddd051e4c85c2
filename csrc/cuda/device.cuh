// What the CUDA kernels share: launching, 16-byte loads, and sums in a fixed order. There are no atomics, so a result
// never depends on scheduling. Only what tests/kernels/emulation/cuda.h models may be used.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <mma.h>
#endif

#include <initializer_list>

#include "../flip.h"

namespace flip {

using bfloat16 = __nv_bfloat16;

constexpr int kLanes = 32;
constexpr int kWarps = 4;
constexpr int kThreads = kLanes * kWarps;  // in every block

#define FLIP_KERNEL static __global__ __launch_bounds__(kThreads) void

template <typename... Parameters, typename... Arguments>
int launch(void (*kernel)(Parameters...), int64_t blocks, void* stream, Arguments... arguments) {
  if (blocks == 0) return 0;
  if (blocks < 0 || blocks > INT32_MAX) return FLIP_BAD_ARGUMENT;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(stream);
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

__host__ __device__ constexpr int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }

__device__ __forceinline__ int lane() { return threadIdx.x % kLanes; }
__device__ __forceinline__ int warp() { return threadIdx.x / kLanes; }

// A block's place among those that share a job.
struct Block {
  int number, count;

  static __device__ __forceinline__ Block of_grid() { return {int(blockIdx.x), int(gridDim.x)}; }
};

// Several layers' work for one launch. It travels as a parameter, so nothing has to be copied to the device first.
template <typename Job>
struct Jobs {
  Job each[FLIP_LONGEST_LIST];
  int64_t starts[FLIP_LONGEST_LIST + 1];  // each job's first block
  int count;

  void add(Job job, int64_t blocks) {
    static_assert(sizeof(Jobs) <= 3900, "a kernel's parameters may take 4 KiB in all");
    each[count] = job;
    starts[count + 1] = starts[count] + blocks;
    ++count;
  }

  int64_t blocks() const { return starts[count]; }

  // The number of this block's job.
  __device__ __forceinline__ int own() const {
    int job = 0;
    while (starts[job + 1] <= blockIdx.x) ++job;
    return job;
  }

  __device__ __forceinline__ Block block(int job) const {
    return {int(blockIdx.x - starts[job]), int(starts[job + 1] - starts[job])};
  }
};

// Sixteen bytes of a row, which is the widest load there is.
template <typename T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  uint32_t words[4];

  __device__ __forceinline__ float get(int i) const {
    if constexpr (kSize == 4) return __uint_as_float(words[i]);
    else return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }

  // Rounds to nearest. The element must still be zero.
  __device__ __forceinline__ void put(int i, float value) {
    if constexpr (kSize == 4) words[i] = __float_as_uint(value);
    else words[i / 2] |= uint32_t(__bfloat16_as_ushort(bfloat16(value))) << i % 2 * 16;
  }

  __device__ __forceinline__ float squared_length() const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) total = fmaf(get(i), get(i), total);
    return total;
  }
};

template <typename T>
struct Matrix {
  T* data;
  int64_t rows;
  int width, stride;

  __device__ __forceinline__ Matrix example(const int64_t* offsets, int64_t number) const {
    return {data + offsets[number] * stride, offsets[number + 1] - offsets[number], width, stride};
  }

  __device__ __forceinline__ bool is_whole_pack(const T* start, int column) const {
    return column + Pack<T>::kSize <= width && reinterpret_cast<uintptr_t>(start) % sizeof(Pack<T>) == 0;
  }

  // Zeros outside the matrix. With `ones`, it has one more column, of ones: the input of a bias.
  __device__ __forceinline__ Pack<T> load(int64_t row, int column, bool ones = false) const {
    Pack<T> pack = {};
    if (row >= rows || column > width) return pack;
    const T* start = data + row * stride + column;
    if (is_whole_pack(start, column)) return *reinterpret_cast<const Pack<T>*>(start);
#pragma unroll
    for (int i = 0; i < Pack<T>::kSize; ++i)
      pack.put(i, column + i < width ? float(start[i]) : float(ones && column + i == width));
    return pack;
  }

  __device__ __forceinline__ void store(int64_t row, int column, Pack<T> pack) const {
    if (column >= width) return;
    T* start = data + row * stride + column;
    if (is_whole_pack(start, column)) {
      *reinterpret_cast<Pack<T>*>(start) = pack;
      return;
    }
#pragma unroll
    for (int i = 0; i < Pack<T>::kSize; ++i)
      if (column + i < width) start[i] = T(pack.get(i));
  }
};

template <typename T>
Matrix<T> typed(FlipMatrix matrix) {
  return {static_cast<T*>(matrix.data), matrix.rows, int(matrix.width), int(matrix.stride)};
}

// Calls `work` with a zero of the type that the matrices of all the lists have. They must have the same rows too.
template <typename Work>
int with_type(Work work, int64_t count, std::initializer_list<const FlipMatrix*> lists) {
  if (count < 1 || count > FLIP_LONGEST_LIST) return FLIP_BAD_ARGUMENT;
  const FlipMatrix first = **lists.begin();
  for (const FlipMatrix* list : lists) {
    for (int i = 0; i < count; ++i)
      if (list[i].type != first.type || list[i].rows != first.rows) return FLIP_BAD_ARGUMENT;
  }
  if (first.type == FLIP_FLOAT32) return work(0.f);
  if (first.type == FLIP_BFLOAT16) return work(bfloat16(0.f));
  return FLIP_BAD_ARGUMENT;
}

// Every lane gets the sum.
__device__ __forceinline__ double warp_sum(double value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// For each lane, the sum of its values over the warps.
template <typename Number>
__device__ __forceinline__ Number sum_across_warps(Number value) {
  __shared__ Number values[kWarps][kLanes];
  __syncthreads();  // the last call's readers are done
  values[warp()][lane()] = value;
  __syncthreads();  // every warp has written
  return (values[0][lane()] + values[1][lane()]) + (values[2][lane()] + values[3][lane()]);
}

__device__ __forceinline__ double block_sum(double value) { return warp_sum(sum_across_warps(value)); }

// Called by a whole warp.
template <typename T>
__device__ __forceinline__ double squared_row_length(Matrix<T> matrix, int64_t row) {
  double total = 0;
  for (int column = lane() * Pack<T>::kSize; column < matrix.width; column += kLanes * Pack<T>::kSize)
    total += matrix.load(row, column).squared_length();
  return warp_sum(total);
}

// One block's share of an example's squared norm and of its ceiling.
struct Partial {
  double norm, ceiling;
};

// `parts` neighbouring blocks share an example. The longest examples, which stand last, start first.
struct Share {
  int64_t example;
  int part, parts;

  __device__ __forceinline__ Share(Block block, int parts)
      : example((block.count - 1 - block.number) / parts), part(block.number % parts), parts(parts) {}

  // Called by the whole block, with each thread's own sums.
  __device__ __forceinline__ void report(Partial* partials, double norm, double ceiling) const {
    const Partial sum = {block_sum(norm), block_sum(ceiling)};
    if (threadIdx.x == 0) partials[example * parts + part] = sum;
  }
};

// The second launch of a reduction across blocks gives each example a warp.
__device__ __forceinline__ int64_t example_of_warp() { return int64_t{blockIdx.x} * kWarps + warp(); }

__device__ __forceinline__ Partial sum_partials(const Partial* partials, int64_t example, int parts) {
  Partial sum = {};
  for (int part = lane(); part < parts; part += kLanes) {
    sum.norm += partials[example * parts + part].norm;
    sum.ceiling += partials[example * parts + part].ceiling;
  }
  return {warp_sum(sum.norm), warp_sum(sum.ceiling)};
}

}  // namespace flip
