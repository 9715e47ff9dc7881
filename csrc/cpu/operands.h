// What the families of kernels share. Python passes each struct as a tuple of its fields.
#pragma once

#include <cstdint>

#include "../array.h"

namespace uq {

// Elementwise kernels cut their work into tasks of this many elements, whatever the thread count.
constexpr int64_t kTaskSize = 8192;

// Kernels that sum along rows cut a wide row into spans of this many columns.
constexpr int64_t kSpan = 16384;

// No instruction set's panels have more columns. One worker of `weighted_gram` needs so many floats per
// column.
constexpr int64_t kWidestPanel = 32;

// [samples, examples, heads, rows, columns], with dense rows.
struct Heads {
  Array values;
  int64_t sample_stride, example_stride, head_stride, row_stride;
  int64_t shared_by;  // So many heads of the queries read one of these.
  UQ_FIELDS(values, sample_stride, example_stride, head_stride, row_stride, shared_by)
};

// Queries, keys and values, or their variances or tangents, any of which may be absent.
struct AttentionInputs {
  Heads q, k, v;
  UQ_FIELDS(q, k, v)
};

// No size is zero. Queries and keys have `features` columns, and values have `width`.
struct AttentionSettings {
  int64_t batch, heads, queries, keys, features, width;
  float scale;
  bool is_causal;
  UQ_FIELDS(batch, heads, queries, keys, features, width, scale, is_causal)
};

struct Scratch {
  Array floats;
  int64_t per_worker;
  UQ_FIELDS(floats, per_worker)
};

// Calls run(context, task) for every task in [0, tasks), on torch's threads, with denormals flushed to zero.
void run_tasks(int64_t tasks, int threads, void (*run)(const void* context, int64_t task),
               const void* context);

}  // namespace uq
