// Enough of CUDA for g++ to run csrc/cuda on a CPU. Blocks run one at a time, and scheduler.cpp runs their threads.
//
// It models barriers, shuffles, shared memory, and tensor cores with their alignment rules and their rounding towards
// zero. It says nothing about speed, streams, or races between blocks.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  constexpr dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, gridDim;

namespace emulation {
void run_grid(unsigned blocks, unsigned threads, void (*body)(void*), void* context);
bool block_barrier(bool vote);
// Every lane of the warp gives `size` bytes and gets all 32 lanes' back. Unlike a barrier, this orders no memory.
const void* exchange(const void* own, size_t size);
void multiply_fragments(float* sums, const float* left, const float* right);
void require(bool condition, const char* what);

// CUDA does not say where in a 16 x 16 matrix a lane's elements are, so they are scattered, for each use differently.
constexpr int place(int use, int lane, int element) { return ((lane * 8 + element) * (37 + 22 * use) + use) % 256; }
}  // namespace emulation

using cudaStream_t = void*;
using cudaError_t = int;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};
inline const char* cudaGetErrorString(cudaError_t) { return "emulated error"; }

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  auto body = [&] { kernel(arguments...); };
  emulation::run_grid(config->gridDim.x, config->blockDim.x, [](void* run) { (*(decltype(body)*)run)(); }, &body);
  return 0;
}

inline void __syncthreads() { emulation::block_barrier(false); }
inline int __syncthreads_or(int vote) { return emulation::block_barrier(vote); }

inline double __shfl_xor_sync(unsigned mask, double value, int distance) {
  emulation::require(mask == ~0u, "only whole warps shuffle");
  return static_cast<const double*>(emulation::exchange(&value, sizeof value))[threadIdx.x % 32 ^ distance];
}

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }

struct __nv_bfloat16 {
  uint16_t bits;
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {
    const uint32_t wide = __float_as_uint(value);
    bits = isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
  explicit operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};
inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }

namespace nvcuda::wmma {

using matrix_a = std::integral_constant<int, 0>;
using matrix_b = std::integral_constant<int, 1>;
using accumulator = std::integral_constant<int, 2>;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <typename Use, int kRows, int kColumns, int kDepth, typename T, typename Layout = void>
struct fragment {
  static_assert(kRows == 16 && kColumns == 16 && kDepth == 16);
  static constexpr int num_elements = 8;
  float x[num_elements];
};

template <typename Fragment>
void fill_fragment(Fragment& fragment, float value) {
  for (float& element : fragment.x) element = value;
}

template <typename Use, typename T, typename Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& fragment, const T* matrix, unsigned stride,
                      layout_t layout = std::is_same_v<Layout, row_major> ? mem_row_major : mem_col_major) {
  emulation::require(reinterpret_cast<uintptr_t>(matrix) % 32 == 0, "a fragment must start on a 32-byte boundary");
  emulation::require(stride * sizeof(T) % 16 == 0, "a fragment's stride must be a multiple of 16 bytes");
  for (int i = 0; i < 8; ++i) {
    const int place = emulation::place(Use::value, threadIdx.x % 32, i), row = place / 16, column = place % 16;
    fragment.x[i] = float(matrix[layout == mem_row_major ? row * stride + column : column * stride + row]);
  }
}

template <typename Sums, typename Left, typename Right>
void mma_sync(Sums& result, const Left& left, const Right& right, const Sums& sums) {
  result = sums;
  emulation::multiply_fragments(result.x, left.x, right.x);
}

}  // namespace nvcuda::wmma
