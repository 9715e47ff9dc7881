// Loops over tasks and over vectors.
#pragma once

#include "memory.h"
#include "operands.h"

// Marks the body of a vector loop.
#define UQ_BODY __attribute__((always_inline))

namespace uq::UQ_ISA {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// Calls body(at) along [begin, end), where `at` is a Whole or a Partial.
template <class Body>
UQ_INLINE void for_each_vector(int64_t begin, int64_t end, Body body) {
  for (; begin + kWidth <= end; begin += kWidth) body(Whole{begin});
  if (begin < end) body(Partial{begin, end - begin});
}

// The same, with a Plain for each Whole if `plain`.
template <class Body>
UQ_INLINE void for_each_vector(bool plain, int64_t begin, int64_t end, Body body) {
  if (plain) {
    for (; begin + kWidth <= end; begin += kWidth) body(Plain{{begin}});
  }
  for_each_vector(begin, end, body);
}

// Calls body(task, begin, end) for consecutive ranges of `step` that cover [0, size), in parallel.
template <class Body>
void for_each_range(int64_t size, int64_t step, int threads, Body body) {
  const auto run = [=](int64_t task) {
    // A copy on the stack cannot alias the outputs, so its pointers and dtypes stay in registers.
    const Body local = body;
    local(task, task * step, smaller((task + 1) * step, size));
  };
  const auto call = [](const void* context, int64_t task) { (*static_cast<decltype(&run)>(context))(task); };
  run_tasks(ceil_div(size, step), threads, call, &run);
}

// Sums of N quantities along a row. body(at, sums) adds one vector's share. Blocks of the row are added
// up in double, so that the error does not grow with the width.
template <int N, class Body>
UQ_INLINE void row_sums(bool plain, int64_t width, double (&totals)[N], Body body) {
  for (double& each : totals) each = 0;
  for (int64_t begin = 0; begin < width; begin += 4096) {
    Lanes sums[N];
    for (Lanes& each : sums) each = 0.0f;
    for_each_vector(plain, begin, smaller(begin + 4096, width), [&](auto at) UQ_BODY { body(at, sums); });
    for (int k = 0; k < N; ++k) totals[k] += sum(sums[k]);
  }
}

template <int N, class Body>
UQ_INLINE void row_means(bool plain, int64_t width, float (&means)[N], Body body) {
  double totals[N];
  row_sums(plain, width, totals, body);
  for (int k = 0; k < N; ++k) means[k] = totals[k] * (1.0 / width);
}

// Up to kChunk consecutive elements of a [rows, width] matrix, few enough for scratch in the first cache:
// several whole rows, or a piece of one.
constexpr int64_t kChunk = 1024;

struct Chunk {
  int64_t row, rows, column, columns;
  int64_t start, size;  // as flat indices
};

// Calls body(group, chunk) in parallel. A task takes one group of rows, and one span of kSpan columns.
template <class Body>
void for_each_chunk(int64_t rows, int64_t width, int64_t rows_per_group, int threads, Body body) {
  const int64_t spans = ceil_div(width, kSpan), step = width < kChunk ? kChunk / width : 1;
  for_each_range(ceil_div(rows, rows_per_group) * spans, 1, threads, [=](int64_t task, int64_t, int64_t) {
    const int64_t group = task / spans, span = task % spans;
    const int64_t last_row = smaller((group + 1) * rows_per_group, rows);
    const int64_t last_column = smaller((span + 1) * kSpan, width);
    for (int64_t row = group * rows_per_group; row < last_row; row += step) {
      for (int64_t column = span * kSpan; column < last_column; column += kChunk) {
        const int64_t height = smaller(step, last_row - row), length = smaller(kChunk, last_column - column);
        body(group, Chunk{row, height, column, length, row * width + column, height * length});
      }
    }
  });
}

// The first element that a head of the queries reads of an attention's operand.
UQ_INLINE Array head_of(Heads x, int64_t example, int64_t head) {
  return offset(x.values, example * x.example_stride + head / x.shared_by * x.head_stride);
}

// The tokens that count in an example.
struct Tokens {
  int64_t start, stop;
};

UQ_INLINE Tokens tokens_of(uintptr_t spans, int64_t b, int64_t tokens) {
  if (!spans) return {0, tokens};
  const Tokens own = reinterpret_cast<const Tokens*>(spans)[b];
  return {own.start < 0 ? 0 : smaller(own.start, tokens), smaller(own.stop, tokens)};
}

#define UQ_UNROLLED _Pragma("GCC unroll 16") for

// One native vector from `index` on, with zeros beyond `count` elements. A convolution's rows are so short
// that a partial vector must cost no more than a whole one.
UQ_INLINE Floats load_up_to(Array a, int64_t index, int64_t count) {
  if (count >= kNativeWidth) {
    if (__builtin_expect(a.type == DType::kFloat32, 1)) return read<Floats>(a.data, index, 0);
    const Shorts bits = read<Shorts>(a.data, index, 0);
    return a.type == DType::kBFloat16 ? from_bfloat16(bits) : from_float16(bits);
  }
#if defined(UQ_ISA_avx512)
  if (a.type == DType::kFloat32)
    return _mm512_maskz_loadu_ps((1 << count) - 1, static_cast<float*>(a.data) + index);
#elif defined(UQ_ISA_avx2)
  const Ints inside = Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count);
  if (a.type == DType::kFloat32)
    return _mm256_maskload_ps(static_cast<float*>(a.data) + index, __m256i(inside));
#endif
  return Partial{index, count}.load(a).v[0];
}

}  // namespace uq::UQ_ISA
