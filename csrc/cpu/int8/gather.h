// Reads part of a matrix, of any dtype and whichever way it lies, as float32 vectors across its width.
#pragma once

#include <new>

#include "../panels.h"
#include "dot.h"

namespace uq::UQ_ISA {

// Memory for the length of one call, aligned to a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kLine))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, kLine); }
  T* get() const { return data_; }

 private:
  static constexpr std::align_val_t kLine{64};
  T* const data_;
};

// Calls body(array) with a dtype that the compiler knows, so that its loads and stores do not branch.
template <class Body>
UQ_INLINE void with_dtype(Array a, Body body) {
  if (a.type == DType::kFloat32) return body(Array{a.data, DType::kFloat32});
  if (a.type == DType::kBFloat16) return body(Array{a.data, DType::kBFloat16});
  body(Array{a.data, DType::kFloat16});
}

using Gathered = Floats[kBlock][kAcross];

// Up to kBlock x kStrip elements of a matrix. Reading one prefetches the element that lies `ahead` of it.
struct Window {
  Array values;
  int64_t depth, width, depth_stride, ahead;
  bool is_by_rows;
  int64_t starts[kStrip];  // of its columns, unless it lies by rows

  // From [k, column] of matrix b on. `chosen` may list the columns that count, if it does not lie by rows.
  UQ_INLINE Window(const Matrices& m, int64_t b, int64_t k, int64_t column, int64_t length,
                   const int64_t* chosen = nullptr)
      : values(offset(m.values, b * m.batch_stride + k * m.depth_stride)),
        depth(length),
        width(smaller(kStrip, m.width - column)),
        depth_stride(m.depth_stride),
        is_by_rows(m.width_stride == 1 && !chosen) {
    ahead = is_by_rows ? kStrip : kBlock;
    if (is_by_rows) values = offset(values, column);
    for (int64_t c = 0; !is_by_rows && c < width; ++c) {
      starts[c] = (chosen ? chosen[column + c] : column + c) * m.width_stride;
    }
  }
};

// A patch is so many vectors, each from one step of the depth: whole runs, and whole squares to transpose.
constexpr int kPatch = kRun > kNativeWidth ? kRun : kNativeWidth;

// The vectors that `load_patch` reads, where some lie beyond the window's edge. Those are zero.
__attribute__((noinline)) inline void load_edge(const Window& from, int64_t k, int v, Floats* y) {
  for (int i = 0; i < kPatch; ++i) {
    const int64_t column = v * kNativeWidth + (from.is_by_rows ? 0 : i % kNativeWidth);
    const int64_t row = k + (from.is_by_rows ? i : i / kNativeWidth * kNativeWidth);
    if (row >= from.depth || column >= from.width) {
      y[i] = Floats{};
    } else if (from.is_by_rows) {
      y[i] = load_up_to(from.values, row * from.depth_stride + column, from.width - column);
    } else {
      y[i] = load_up_to(from.values, from.starts[column] + row, from.depth - row);
    }
  }
}

// Vector v of the window's rows from k on.
UQ_INLINE void load_patch(const Window& from, int64_t k, int v, Floats (&y)[kPatch]) {
  const int column = v * kNativeWidth;
  if (k + kPatch <= from.depth && column + kNativeWidth <= from.width) {
    with_dtype(from.values, [&](Array a) UQ_BODY {
      const int64_t size = element_size(a), ahead = from.ahead * size;
      const auto line = [&](char* at) UQ_BODY {
        __builtin_prefetch(at + ahead, 0, 2);
        return load_up_to({at, a.type}, 0, kNativeWidth);
      };
      if (from.is_by_rows) {
        const int64_t stride = from.depth_stride * size;
        char* at = static_cast<char*>(a.data) + k * stride + column * size;
        UQ_UNROLLED(int i = 0; i < kPatch; ++i, at += stride) {
          __asm__("" : "+r"(at));  // Or GCC 12 keeps a table of offsets on the stack, and multiplies each.
          y[i] = line(at);
        }
      } else {
        char* const top = static_cast<char*>(a.data) + k * size;
        UQ_UNROLLED(int i = 0; i < kPatch; ++i) {
          y[i] =
              line(top + (from.starts[column + i % kNativeWidth] + i / kNativeWidth * kNativeWidth) * size);
        }
      }
    });
  } else {
    Floats edge[kPatch];
    load_edge(from, k, v, edge);
    UQ_UNROLLED(int i = 0; i < kPatch; ++i) y[i] = edge[i];
  }
  if (from.is_by_rows) return;
  UQ_UNROLLED(int first = 0; first < kPatch; first += kNativeWidth) {
    Floats square[kNativeWidth];
    UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) square[i] = y[first + i];
    transpose(square);
    UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) y[first + i] = square[i];
  }
}

// The window, padded with zeros to whole patches and a whole strip.
__attribute__((noinline)) inline void gather(const Window& from, Gathered& to) {
  for (int64_t k = 0; k < from.depth; k += kPatch) {
    _Pragma("GCC unroll 1") for (int v = 0; v < kAcross; ++v) {
      Floats y[kPatch];
      load_patch(from, k, v, y);
      UQ_UNROLLED(int i = 0; i < kPatch; ++i) to[k + i][v] = y[i];
    }
  }
}

}  // namespace uq::UQ_ISA
