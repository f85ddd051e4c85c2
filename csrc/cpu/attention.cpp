// Attention over packed rows of any lengths. torch's kernel needs a call for each length, and is slow on short ones.
#include <algorithm>
#include <cmath>
#include <vector>

#include "../noise.h"
#include "simd.h"

namespace flip {
namespace {

// Entry (i, j) is data[i * down + j * across].
struct View {
  float* data;
  int64_t down, across = 1;

  float& at(int64_t i, int64_t j) const { return data[i * down + j * across]; }
  View transposed() const { return {data, across, down}; }
};

template <int kRows, int kVectors>
inline void multiply_tile(View left, View right, int64_t depth, View result) {
  Floats sums[kRows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
    for (int i = 0; i < kRows; ++i)
      for (int j = 0; j < kVectors; ++j) sums[i][j] += left.at(i, k) * load(right.data + k * right.down + j * kLanes);
  }
  for (int i = 0; i < kRows; ++i)
    for (int j = 0; j < kVectors; ++j) memcpy(result.data + i * result.down + j * kLanes, &sums[i][j], sizeof(Floats));
}

template <int kRows>
inline void multiply_rows(View left, View right, int64_t depth, int64_t columns, View result) {
  int64_t j = 0;
  for (; j + 2 * kLanes <= columns; j += 2 * kLanes)
    multiply_tile<kRows, 2>(left, {right.data + j, right.down}, depth, {result.data + j, result.down});
  for (; j + kLanes <= columns; j += kLanes)
    multiply_tile<kRows, 1>(left, {right.data + j, right.down}, depth, {result.data + j, result.down});
  for (; j < columns; ++j) {
    for (int i = 0; i < kRows; ++i) {
      result.at(i, j) = 0;
      for (int64_t k = 0; k < depth; ++k) result.at(i, j) += left.at(i, k) * right.at(k, j);
    }
  }
}

// result = left right. Only `left` may be transposed.
void multiply(View left, View right, int64_t rows, int64_t depth, int64_t columns, View result) {
  const auto from = [](View view, int64_t row) { return View{&view.at(row, 0), view.down, view.across}; };
  int64_t i = 0;
  for (; i + 4 <= rows; i += 4) multiply_rows<4>(from(left, i), right, depth, columns, from(result, i));
  for (; i < rows; ++i) multiply_rows<1>(from(left, i), right, depth, columns, from(result, i));
}

// Of a number up to 0, to a unit of rounding. It has no branches, so loops over it vectorise, and NaN stays NaN.
inline float exponential(float x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
  const uint32_t is_normal = 0u - uint32_t(!(x < -60));  // the others give 0, where a subnormal would be slow
  x = same_bits<float>(same_bits<uint32_t>(x) & is_normal);
  const float shifted = x * 1.44269504f + kRounder, halvings = shifted - kRounder;
  const float r = x - halvings * 0.693359375f + halvings * 2.12194440e-4f;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
  return series * same_bits<float>((same_bits<uint32_t>(shifted) + 127) << 23 & is_normal);
}

// One head of one example, and a thread's room to work on it.
class Head {
 public:
  Head(FlipMatrix queries, FlipMatrix keys, const int64_t* offsets, int64_t heads)
      : queries_(queries), keys_(keys), offsets_(offsets), width_(keys.width / heads), scale_(1 / std::sqrt(width_)) {}

  // Finds the head's attention weights.
  void choose(int64_t example, int64_t head) {
    const bool has_one_query = queries_.rows != keys_.rows;
    first_key_ = offsets_[example], length_ = offsets_[example + 1] - first_key_, column_ = head * width_;
    first_query_ = has_one_query ? example : first_key_, asking_ = has_one_query ? 1 : length_;
    padded_ = (length_ + kLanes - 1) / kLanes * kLanes;
    weights_ = pair_up(by_query(queries_), by_key(keys_), weight_room_);
    for (int64_t i = 0; i < asking_; ++i) {
      float *row = &weights_.at(i, 0), total = 0;
      const float peak = *std::max_element(row, row + length_);
      std::fill(row + length_, row + padded_, -INFINITY);
#pragma omp simd reduction(+ : total)
      for (int64_t j = 0; j < padded_; ++j) total += row[j] = exponential((row[j] - peak) * scale_);
#pragma omp simd
      for (int64_t j = 0; j < padded_; ++j) row[j] *= 1 / total;
    }
  }

  void forward(FlipMatrix values, FlipMatrix outputs) {
    multiply(weights_, by_key(values), asking_, length_, width_, by_query(outputs));
  }

  void backward(FlipMatrix values, FlipMatrix output_grads, FlipMatrix query_grads, FlipMatrix key_grads,
                FlipMatrix value_grads) {
    multiply(weights_.transposed(), by_query(output_grads), length_, asking_, width_, by_key(value_grads));
    const View score_grads = pair_up(by_query(output_grads), by_key(values), grad_room_);
    for (int64_t i = 0; i < asking_; ++i) {
      float *grads = &score_grads.at(i, 0), *weights = &weights_.at(i, 0), mean = 0;
#pragma omp simd reduction(+ : mean)
      for (int64_t j = 0; j < padded_; ++j) mean += weights[j] * grads[j];
#pragma omp simd
      for (int64_t j = 0; j < padded_; ++j) grads[j] = scale_ * weights[j] * (grads[j] - mean);
    }
    multiply(score_grads, by_key(keys_), asking_, length_, width_, by_query(query_grads));
    multiply(score_grads.transposed(), by_query(queries_), length_, asking_, width_, by_key(key_grads));
  }

 private:
  View by_query(FlipMatrix matrix) const { return {row_of(matrix, first_query_) + column_, matrix.stride}; }
  View by_key(FlipMatrix matrix) const { return {row_of(matrix, first_key_) + column_, matrix.stride}; }

  // The dot product of each query's row with each key's, and zeros up to a whole vector.
  View pair_up(View of_queries, View of_keys, std::vector<float>& room) {
    room.resize(asking_ * padded_);
    turned_room_.assign(width_ * padded_, 0.f);
    const View turned = {turned_room_.data(), padded_}, products = {room.data(), padded_};
    for (int64_t j = 0; j < length_; ++j)
      for (int64_t k = 0; k < width_; ++k) turned.at(k, j) = of_keys.at(j, k);
    multiply(of_queries, turned, asking_, width_, padded_, products);
    return products;
  }

  const FlipMatrix queries_, keys_;
  const int64_t* offsets_;
  const int64_t width_;
  const float scale_;
  int64_t first_query_, asking_, first_key_, length_, padded_, column_;
  View weights_;
  std::vector<float> weight_room_, grad_room_, turned_room_;
};

template <typename Work>
int for_each_head(FlipMatrix queries, FlipMatrix keys, const int64_t* offsets, int64_t examples, int64_t heads,
                  Work work) {
  if (!fits(keys, offsets[examples]) || !(fits(queries, keys.rows) || fits(queries, examples)) || heads < 1 ||
      keys.width % heads)
    return FLIP_BAD_ARGUMENT;
#pragma omp parallel
  {
    Head head(queries, keys, offsets, heads);
#pragma omp for schedule(dynamic)
    for (int64_t example = examples - 1; example >= 0; --example) {  // longest first, to finish together
      for (int64_t number = 0; number < heads; ++number) head.choose(example, number), work(head);
    }
  }
  return 0;
}

}  // namespace
}  // namespace flip

int flip_attend(FlipMatrix queries, FlipMatrix keys, FlipMatrix values, const int64_t* offsets, int64_t examples,
                int64_t heads, FlipMatrix outputs, void*) {
  const auto work = [&](flip::Head& head) { head.forward(values, outputs); };
  return flip::for_each_head(queries, keys, offsets, examples, heads, work);
}

int flip_attend_backward(FlipMatrix queries, FlipMatrix keys, FlipMatrix values, const int64_t* offsets,
                         int64_t examples, int64_t heads, FlipMatrix output_grads, FlipMatrix query_grads,
                         FlipMatrix key_grads, FlipMatrix value_grads, void*) {
  const auto work = [&](flip::Head& head) { head.backward(values, output_grads, query_grads, key_grads, value_grads); };
  return flip::for_each_head(queries, keys, offsets, examples, heads, work);
}
