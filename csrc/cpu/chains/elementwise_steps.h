// The steps of a backward chain that move, scale or normalize gradients.
#pragma once

#include "../../math/activations.h"
#include "step.h"

namespace uq::UQ_ISA {

struct LoadStep : WithoutWorkspace {
  int64_t size;

  void run(const ExampleGroup& at) const {
    for (int64_t n = 0; n < at.gradients(); ++n) {
      const int64_t b = n / at.outputs(), k = n % at.outputs();
      copy(at.operand(0, size) + (k * at.chain.examples + b) * size, size, at.out() + n * size);
    }
  }
};

struct StoreStep : WithoutWorkspace {
  int64_t size;

  void run(const ExampleGroup& at) const {
    for (int64_t n = 0; n < at.gradients(); ++n) {
      const int64_t b = n / at.outputs(), k = n % at.outputs();
      copy(at.in() + n * size, size, at.operand(0, size) + (k * at.chain.examples + b) * size);
    }
  }
};

struct SumStep : WithoutWorkspace {
  int64_t size;

  void run(const ExampleGroup& at) const {
    const float *a = at.in(0), *b = at.in(1);
    float* out = at.out();
    along(at.gradients() * size, [=](int64_t i, int64_t count) UQ_BODY {
      write_up_to(out + i, count, read_up_to(a + i, count) + read_up_to(b + i, count));
    });
  }
};

struct MoveStep : WithoutWorkspace {
  int64_t size, new_size, start, shape[4], from[4], to[4];

  void run(const ExampleGroup& at) const {
    const float factor = at.step->number;
    if (shape[0] * shape[1] * shape[2] * shape[3] < new_size) clear(at.out(), at.gradients() * new_size);
    for (int64_t n = 0; n < at.gradients(); ++n) {
      for (int64_t i = 0; i < shape[0]; ++i) {
        for (int64_t j = 0; j < shape[1]; ++j) {
          for (int64_t k = 0; k < shape[2]; ++k) {
            move_row(at.in() + n * size + i * from[0] + j * from[1] + k * from[2], factor,
                     at.out() + n * new_size + start + i * to[0] + j * to[1] + k * to[2]);
          }
        }
      }
    }
  }

  UQ_INLINE void move_row(const float* row, float factor, float* out) const {
    const int64_t length = shape[3], in_step = from[3], out_step = to[3];
    if (in_step == 1 && out_step == 1) {
      return along(length, [=](int64_t i, int64_t count)
                               UQ_BODY { write_up_to(out + i, count, factor * read_up_to(row + i, count)); });
    }
    for (int64_t i = 0; i < length; ++i) out[i * out_step] = factor * row[i * in_step];
  }
};

struct TransposeStep : WithoutWorkspace {
  int64_t rows, columns;

  void run(const ExampleGroup& at) const {
    for (int64_t n = 0; n < at.gradients() * rows * columns; n += rows * columns) {
      transpose_into({at.in() + n, columns}, rows, columns, at.out() + n, rows);
    }
  }
};

// The sizes of a step whose first operand has an element for each element of a gradient, [rows, columns].
struct WithFactors {
  enum : int64_t { kAlike, kTransposed, kOneRow };
  int64_t rows, columns, layout;

  int64_t size() const { return rows * columns; }
  int64_t workspace(BackwardChain) const { return layout == kTransposed ? size() : 0; }

  // One example's factors, in the layout of its gradients.
  Panel factors(const ExampleGroup& at, int64_t b) const {
    if (layout == kOneRow) return {at.operand(0), 0};
    const float* own = at.operand(0, size()) + b * size();
    if (layout == kAlike) return {own, columns};
    transpose_into({own, rows}, columns, rows, at.workspace, columns);
    return {at.workspace, columns};
  }

  template <class Formula>
  UQ_INLINE void map(const ExampleGroup& at, Formula formula) const {
    const int64_t length = layout == kOneRow ? columns : size(), runs = size() / length;
    for (int64_t b = 0; b < at.count; ++b) {
      const float *x = factors(at, b).data, *in = at.in() + b * at.outputs() * size();
      float* out = at.out() + b * at.outputs() * size();
      for (int64_t n = at.outputs() * runs; n > 0; --n, in += length, out += length) {
        along(length, [=](int64_t i, int64_t count) UQ_BODY {
          write_up_to(out + i, count, formula(read_up_to(in + i, count), read_up_to(x + i, count)));
        });
      }
    }
  }
};

struct ScaleStep : WithFactors {
  void run(const ExampleGroup& at) const {
    map(at, [](Floats g, Floats slope) UQ_BODY { return g * slope; });
  }
};

struct MaskStep : WithFactors {
  void run(const ExampleGroup& at) const {
    map(at, [](Floats g, Floats y) UQ_BODY { return y <= 0 ? Floats{} : g; });
  }
};

struct ActivationStep : WithFactors {
  int64_t activation;

  int64_t workspace(BackwardChain chain) const {
    return WithFactors::workspace(chain) + whole_panels(size());
  }

  void run(const ExampleGroup& at) const {
    float* slopes = at.workspace + WithFactors::workspace(at.chain);
    for (int64_t b = 0; b < at.count; ++b) {
      const Array x = floats(factors(at, b).data);
      with_activation(activation, at.step->number, [&](auto f) {
        for (int64_t i = 0; i < size(); i += kWidth) {
          const auto [value, slope] =
              f.point(i + kWidth <= size() ? Whole{i}.load(x) : Partial{i, size() - i}.load(x));
          store(slopes + i, slope);
        }
      });
      for (int64_t n = b * at.outputs(); n < (b + 1) * at.outputs(); ++n) {
        const float* in = at.in() + n * size();
        float* out = at.out() + n * size();
        along(size(), [=](int64_t i, int64_t count) UQ_BODY {
          write_up_to(out + i, count, read_up_to(in + i, count) * read_up_to(slopes + i, count));
        });
      }
    }
  }
};

struct GainStep : WithFactors {
  int64_t workspace(BackwardChain chain) const {
    return WithFactors::workspace(chain) + chain.outputs * columns;
  }

  void run(const ExampleGroup& at) const {
    float* sums = at.workspace + WithFactors::workspace(at.chain);
    for (int64_t b = 0; b < at.count; ++b) {
      const Panel x = at.operand(0) ? factors(at, b) : Panel{nullptr, 0};
      const float* g = at.in() + b * at.outputs() * size();
      const bool needs_sums = rows > 1 || x.data;
      for (int64_t k = 0; needs_sums && k < at.outputs(); ++k) {
        along(columns, [&](int64_t c, int64_t count) UQ_BODY {
          Floats total = {};
          for (int64_t r = 0; r < rows; ++r) {
            const Floats each = read_up_to(g + k * size() + r * columns + c, count);
            total += x.data ? each * read_up_to(x.data + r * x.stride + c, count) : each;
          }
          write_up_to(sums + k * columns + c, count, total);
        });
      }
      add_weighted_products(needs_sums ? sums : g, at.operand(1), at.outputs(), columns, at.covariance_of(b));
    }
  }
};

// With n the normalized row and h = g weight, the row's gradient is (h - mean(h) - n mean(h n)) / sd.
struct NormStep {
  int64_t rows, columns, is_centered;

  int64_t workspace(BackwardChain) const { return columns; }

  template <class Term>
  UQ_INLINE float mean_of(Term term) const {
    Floats total = {};
    along(columns, [&](int64_t c, int64_t count) UQ_BODY { total += term(c, count); });
    return sum_of_lanes(total) * (1.0f / columns);
  }

  void run(const ExampleGroup& at) const {
    const float *weight = at.operand(1), eps = at.step->number;
    float* centered = at.workspace;
    for (int64_t b = 0; b < at.count; ++b) {
      for (int64_t r = 0; r < rows; ++r) {
        const float* x = at.operand(0, rows * columns) + (b * rows + r) * columns;
        const auto of_x = [=](int64_t c, int64_t count) UQ_BODY { return read_up_to(x + c, count); };
        const float mean = is_centered ? mean_of(of_x) : 0.0f;
        const float variance = eps + mean_of([=](int64_t c, int64_t count) UQ_BODY {
                                 write_up_to(centered + c, count, of_x(c, count) - mean);
                                 const Floats d = read_up_to(centered + c, count);
                                 return d * d;
                               });
        const float scale = 1 / __builtin_sqrtf(variance);
        for (int64_t k = 0; k < at.outputs(); ++k) {
          const int64_t start = ((b * at.outputs() + k) * rows + r) * columns;
          pull_row(at.in() + start, weight, centered, scale, at.out() + start);
        }
      }
    }
  }

  UQ_INLINE void pull_row(const float* g, const float* weight, const float* centered, float scale,
                          float* out) const {
    const auto h = [=](int64_t c, int64_t count) UQ_BODY {
      return weight ? read_up_to(g + c, count) * read_up_to(weight + c, count) : read_up_to(g + c, count);
    };
    const auto n = [=](int64_t c, int64_t count) UQ_BODY { return read_up_to(centered + c, count) * scale; };
    const float shift = is_centered ? mean_of(h) : 0.0f;
    const float share = mean_of([=](int64_t c, int64_t count) UQ_BODY { return h(c, count) * n(c, count); });
    along(columns, [=](int64_t c, int64_t count) UQ_BODY {
      write_up_to(out + c, count, (h(c, count) - shift - n(c, count) * share) * scale);
    });
  }
};

}  // namespace uq::UQ_ISA
