// One square tile of a matrix product, held in a block's registers: on tensor cores for bfloat16, by FMA for float32.
//
// Each stage's products are summed from zero and then added to the tile. That keeps every chain of roundings short,
// which matters most on tensor cores: they round towards zero, and a low norm would break the sensitivity bound.
#pragma once

#include <type_traits>

#include "device.cuh"

namespace flip {

// Left to choose how many blocks are resident, the compiler spills registers to make room for one more.
#define FLIP_TILE_KERNEL(side) static __global__ __launch_bounds__(kThreads, side == 32 ? 3 : 2) void

// The axis that is summed over: columns for X Y^T, rows for X^T Y.
enum class Over { kColumns, kRows };

// The rows or columns of `matrix`, from `first` on, that give a tile's rows or columns.
template <typename T>
struct Operand {
  Matrix<T> matrix;
  int first;
  bool ones;
};

// 8 KiB of an operand in shared memory.
template <typename T, int kSide, Over kOver>
struct alignas(32) Stage {
  static constexpr int kPackSize = Pack<T>::kSize;
  static constexpr int kDepth = 8192 / (kSide * sizeof(T));
  static constexpr int kRows = kOver == Over::kColumns ? kSide : kDepth;
  static constexpr int kColumns = kOver == Over::kColumns ? kDepth : kSide;
  static constexpr int kStride = kColumns + kPackSize;  // so that neighbouring rows fall in different banks
  static constexpr int kPacks = kRows * kColumns / (kPackSize * kThreads);  // for each thread
  T values[kRows * kStride];

  static __device__ __forceinline__ int row_of(int pack) {
    return (pack * kThreads + threadIdx.x) * kPackSize / kColumns;
  }
  static __device__ __forceinline__ int column_of_packs() { return threadIdx.x * kPackSize % kColumns; }

  static __device__ __forceinline__ void fetch(Pack<T> (&packs)[kPacks], Operand<T> operand, int depth) {
    const int row = kOver == Over::kColumns ? operand.first : depth;
    const int column = kOver == Over::kColumns ? depth : operand.first;
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      packs[i] = operand.matrix.load(row + row_of(i), column + column_of_packs(), operand.ones);
  }

  __device__ __forceinline__ void fill(const Pack<T> (&packs)[kPacks]) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      *reinterpret_cast<Pack<T>*>(&values[row_of(i) * kStride + column_of_packs()]) = packs[i];
  }

  __device__ __forceinline__ const T* at(int side, int depth) const {
    return &values[kOver == Over::kColumns ? side * kStride + depth : depth * kStride + side];
  }
};

// The threads form a 16 x 8 grid, which repeats across the tile.
template <int kSide>
struct FmaTile {
  static constexpr int kDown = kSide / 16, kAcross = kSide / 8, kCount = kDown * kAcross;
  float entries[kCount] = {};

  static __device__ __forceinline__ int row_of(int entry) { return threadIdx.x / 8 + entry / kAcross * 16; }
  static __device__ __forceinline__ int column_of(int entry) { return threadIdx.x % 8 + entry % kAcross * 8; }

  template <typename T, Over kOver>
  __device__ __forceinline__ void add(const Stage<T, kSide, kOver>& left, const Stage<T, kSide, kOver>& right) {
    float sums[kCount] = {};
#pragma unroll 4
    for (int depth = 0; depth < Stage<T, kSide, kOver>::kDepth; ++depth) {
      float down[kDown], across[kAcross];
#pragma unroll
      for (int i = 0; i < kDown; ++i) down[i] = float(*left.at(row_of(i * kAcross), depth));
#pragma unroll
      for (int i = 0; i < kAcross; ++i) across[i] = float(*right.at(column_of(i), depth));
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = fmaf(down[i / kAcross], across[i % kAcross], sums[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) entries[i] += sums[i];
  }

  // Bit i is set if this thread's entry i lies on the diagonal.
  static __device__ __forceinline__ uint32_t diagonal() {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits |= uint32_t(row_of(i) == column_of(i)) << i;
    return bits;
  }
};

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800

namespace wmma = nvcuda::wmma;

// Each warp takes a quarter of the tile, as fragments of 16 x 16.
template <int kSide>
struct TensorCoreTile {
  using Sums = wmma::fragment<wmma::accumulator, 16, 16, 16, float>;
  static constexpr int kSpan = kSide / 32, kFragments = kSpan * kSpan, kCount = kFragments * Sums::num_elements;
  float entries[kCount] = {};

  static __device__ __forceinline__ int row_of(int fragment) { return (warp() / 2 * kSpan + fragment / kSpan) * 16; }
  static __device__ __forceinline__ int column_of(int fragment) { return (warp() % 2 * kSpan + fragment % kSpan) * 16; }

  // Always 64 deep at a time, so that an entry does not depend on the tile's side, which the other examples decide.
  template <Over kOver>
  __device__ __forceinline__ void add(const Stage<bfloat16, kSide, kOver>& left,
                                      const Stage<bfloat16, kSide, kOver>& right) {
#pragma unroll
    for (int first = 0; first < Stage<bfloat16, kSide, kOver>::kDepth; first += 64) add_64(left, right, first);
  }

  template <Over kOver>
  __device__ __forceinline__ void add_64(const Stage<bfloat16, kSide, kOver>& left,
                                         const Stage<bfloat16, kSide, kOver>& right, int first) {
    using Staged = Stage<bfloat16, kSide, kOver>;
    using LeftLayout = std::conditional_t<kOver == Over::kColumns, wmma::row_major, wmma::col_major>;
    using RightLayout = std::conditional_t<kOver == Over::kColumns, wmma::col_major, wmma::row_major>;
    Sums sums[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) wmma::fill_fragment(sums[i], 0.f);
#pragma unroll
    for (int depth = first; depth < first + 64; depth += 16) {
      wmma::fragment<wmma::matrix_a, 16, 16, 16, bfloat16, LeftLayout> down[kSpan];
      wmma::fragment<wmma::matrix_b, 16, 16, 16, bfloat16, RightLayout> across[kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        wmma::load_matrix_sync(down[i], left.at(row_of(i * kSpan), depth), Staged::kStride);
        wmma::load_matrix_sync(across[i], right.at(column_of(i), depth), Staged::kStride);
      }
#pragma unroll
      for (int i = 0; i < kFragments; ++i) wmma::mma_sync(sums[i], down[i / kSpan], across[i % kSpan], sums[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) entries[i] += sums[i / Sums::num_elements].x[i % Sums::num_elements];
  }

  // A fragment's layout is not documented, so its diagonal is found by loading the identity matrix.
  static __device__ __forceinline__ uint32_t diagonal() {
    alignas(32) __shared__ float identity[16 * 16];
    for (int i = threadIdx.x; i < 16 * 16; i += kThreads) identity[i] = i / 16 == i % 16;
    __syncthreads();
    Sums marks;
    wmma::load_matrix_sync(marks, identity, 16, wmma::mem_row_major);
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int fragment = i / Sums::num_elements;
      bits |= uint32_t(row_of(fragment) == column_of(fragment) && marks.x[i % Sums::num_elements] != 0) << i;
    }
    return bits;
  }
};

template <typename T, int kSide>
using Tile = std::conditional_t<std::is_same_v<T, bfloat16>, TensorCoreTile<kSide>, FmaTile<kSide>>;

#else  // earlier cards have no bfloat16 tensor cores

template <typename T, int kSide>
using Tile = FmaTile<kSide>;

#endif

// Called by the whole block. Which entry a thread holds is unspecified, but the same in every tile of one type.
template <int kSide, Over kOver, typename T>
__device__ __forceinline__ Tile<T, kSide> multiply(Operand<T> left, Operand<T> right) {
  using Staged = Stage<T, kSide, kOver>;
  __shared__ Staged left_stage, right_stage;
  const int extent = kOver == Over::kColumns ? left.matrix.width : int(left.matrix.rows);
  Tile<T, kSide> tile;
  Pack<T> left_packs[Staged::kPacks], right_packs[Staged::kPacks];
  // Each turn starts one stage's loads, and multiplies the stage before it while they are under way.
  for (int depth = 0;; depth += Staged::kDepth) {
    if (depth < extent) {
      Staged::fetch(left_packs, left, depth);
      Staged::fetch(right_packs, right, depth);
    }
    if (depth > 0) tile.add(left_stage, right_stage);
    if (depth >= extent) return tile;
    __syncthreads();  // the stages have been read
    left_stage.fill(left_packs);
    right_stage.fill(right_packs);
    __syncthreads();  // the stages are full
  }
}

}  // namespace flip
