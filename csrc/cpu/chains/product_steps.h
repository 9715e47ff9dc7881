// The linear layers and convolutions of a backward chain. Each adds sum S G_k G_l to the covariance, where
// G_k = sum over tokens of g_k x^T is one example's gradient of the weight.
#pragma once

#include "step.h"

namespace uq::UQ_ISA {

// One example's gradients, [outputs, tokens, rows], and inputs, [tokens, columns], at a weight.
struct WeightFactors {
  // With several outputs, so many rows of each G are formed at a time.
  static constexpr int64_t kRowsAtOnce = kPanelRows;

  const float *g, *x;
  int64_t tokens, rows, columns, output_stride;

  static int64_t workspace(int64_t outputs, int64_t columns) { return outputs * kRowsAtOnce * columns; }

  void add_covariance(const ExampleGroup& at, int64_t b, const float* var, float* tiles) const {
    const auto gradient = [&](int64_t k, int64_t top) {
      return Product{{g + k * output_stride + top, 1, rows}, {x, columns}, tokens};
    };
    if (at.outputs() == 1) {
      *at.covariance_of(b) += weighted_squares(rows, columns, gradient(0, 0), var);
      return;
    }
    for (int64_t top = 0; top < rows; top += kRowsAtOnce) {
      const int64_t height = smaller(kRowsAtOnce, rows - top), size = height * columns;
      for (int64_t k = 0; k < at.outputs(); ++k) {
        multiply_into(height, columns, gradient(k, top), tiles + k * size, columns);
      }
      add_weighted_products(tiles, var + top * columns, at.outputs(), size, at.covariance_of(b));
    }
  }
};

struct LinearStep {
  // With fewer gradients in a group, too many lanes of `add_one_token` would be empty.
  static constexpr int64_t kFewestForLanes = 5;

  int64_t tokens, rows, columns;

  bool takes_lanes(BackwardChain chain) const {
    return tokens == 1 && chain.group * chain.outputs >= kFewestForLanes;
  }

  int64_t workspace(BackwardChain chain) const {
    if (takes_lanes(chain)) return chain.group * (columns + 2 * rows);
    return WeightFactors::workspace(chain.outputs, columns);
  }

  void run(const ExampleGroup& at) const {
    const float *x = at.operand(1, tokens * columns), *var = at.operand(2);
    if (tokens == 1) pull(at, 0, at.gradients());
    if (takes_lanes(at.chain)) return var ? add_one_token(at, x, var) : void();

    for (int64_t b = 0; b < at.count; ++b) {
      const int64_t first = b * at.outputs() * tokens;
      const auto [start, stop] =
          tokens == 1 ? Tokens{0, 1}
                      : live_rows(at.in() + first * rows, at.outputs(), tokens * rows, tokens, rows);
      if (tokens > 1 && stop - start == tokens) {
        pull(at, first, at.outputs() * tokens);
      } else if (tokens > 1 && at.out()) {
        clear(at.out() + first * columns, at.outputs() * tokens * columns);
        for (int64_t k = 0; k < at.outputs(); ++k) pull(at, first + k * tokens + start, stop - start);
      }
      if (!var || start == stop) continue;
      const WeightFactors own{at.in() + (first + start) * rows,
                              x + (b * tokens + start) * columns,
                              stop - start,
                              rows,
                              columns,
                              tokens * rows};
      own.add_covariance(at, b, var, at.workspace);
    }
  }

  // Takes `count` rows of the group's gradients back to the layer's input.
  void pull(const ExampleGroup& at, int64_t first, int64_t count) const {
    if (!at.out()) return;
    const Product product{{at.in() + first * rows, rows, 1}, {at.operand(0), columns}, rows};
    multiply_into(count, columns, product, at.out() + first * columns, columns);
  }

  // With one token, the sum is that of g_k g_l (S x^2). All outputs share S x^2, which is found with the
  // examples along the lanes.
  void add_one_token(const ExampleGroup& at, const float* x, const float* var) const {
    const int64_t count = at.count;
    float *squares = at.workspace, *sums = squares + columns * count, *by_example = sums + rows * count;
    transpose_into({x, columns}, count, columns, squares, count);
    along(columns * count, [=](int64_t i, int64_t some) UQ_BODY {
      const Floats each = read_up_to(squares + i, some);
      write_up_to(squares + i, some, each * each);
    });
    multiply_into(rows, count, {{var, columns, 1}, {squares, count}, columns}, sums, count);
    transpose_into({sums, count}, rows, count, by_example, rows);
    for (int64_t b = 0; b < count; ++b) {
      add_weighted_products(at.in() + b * at.outputs() * rows, by_example + b * rows, at.outputs(), rows,
                            at.covariance_of(b));
    }
  }
};

// A linear layer on patches. Gradients and weights have their channels last, so a patch is a few long runs
// of the padded image. Only one example's patches ever exist.
struct ConvolutionStep {
  // The gradients of so many patches are formed at a time, and added to the image's from the first cache.
  static constexpr int64_t kPatchesAtOnce = 4 * kPanelRows;

  struct Axis {
    int64_t size, results, window, stride, padding, dilation;

    int64_t padded() const { return size + 2 * padding; }
  };

  int64_t rows, channels, has_channels_last;  // The last is about the images.
  Axis down, across;

  int64_t pixels() const { return down.size * across.size; }
  int64_t patches() const { return down.results * across.results; }
  int64_t columns() const { return down.window * across.window * channels; }
  int64_t padded_size() const { return down.padded() * across.padded() * channels; }

  int64_t workspace(BackwardChain chain) const {
    return whole_panels(padded_size()) + whole_panels(patches() * columns()) +
           WeightFactors::workspace(chain.outputs, columns()) + pixels() * channels;
  }

  void run(const ExampleGroup& at) const {
    float *padded = at.workspace, *unfolded = padded + whole_panels(padded_size());
    float* rest = unfolded + whole_panels(patches() * columns());
    const int64_t size = patches() * rows, image_size = pixels() * channels;
    for (int64_t b = 0; b < at.count; ++b) {
      const float* g = at.in() + b * at.outputs() * size;
      for (int64_t k = 0; at.out() && k < at.outputs(); ++k) {
        pull(g + k * size, at.operand(0), padded, unfolded, at.out() + (b * at.outputs() + k) * image_size);
      }
      if (!at.operand(2)) continue;
      const float* image = at.operand(1, image_size) + b * image_size;
      if (!has_channels_last && channels > 1) {
        transpose_into({image, pixels()}, channels, pixels(), rest, channels);
        image = rest;
      }
      unfold(image, padded, unfolded);
      WeightFactors{g, unfolded, patches(), rows, columns(), size}.add_covariance(at, b, at.operand(2), rest);
    }
  }

  void pull(const float* g, const float* weight, float* padded, float* unfolded, float* out) const {
    clear(padded, padded_size());
    for (int64_t first = 0; first < patches(); first += kPatchesAtOnce) {
      const int64_t count = smaller(kPatchesAtOnce, patches() - first);
      multiply_into(count, columns(), {{g + first * rows, rows, 1}, {weight, columns()}, rows}, unfolded,
                    columns());
      for_each_pair(first, count, padded, unfolded, [](float* pixel, float* patch, int64_t some) UQ_BODY {
        write_up_to(pixel, some, read_up_to(pixel, some) + read_up_to(patch, some));
      });
    }
    const int64_t length = across.size * channels;
    for (int64_t y = 0; y < down.size; ++y) copy(padded + start_of_row(y), length, out + y * length);
  }

  void unfold(const float* image, float* padded, float* unfolded) const {
    clear(padded, padded_size());
    const int64_t length = across.size * channels;
    for (int64_t y = 0; y < down.size; ++y) copy(image + y * length, length, padded + start_of_row(y));
    for_each_pair(0, patches(), padded, unfolded, [](float* pixel, float* patch, int64_t some) UQ_BODY {
      write_up_to(patch, some, read_up_to(pixel, some));
    });
  }

  int64_t start_of_row(int64_t y) const {
    return ((y + down.padding) * across.padded() + across.padding) * channels;
  }

  // Calls body(place in the padded image, place in the patches, floats) for each vector of `count` patches.
  template <class Body>
  UQ_INLINE void for_each_pair(int64_t first, int64_t count, float* padded, float* patch, Body body) const {
    const Axis y = down, x = across;
    // Without dilation, each row of a window is one run.
    const int64_t runs = x.dilation == 1 ? 1 : x.window, length = x.window / runs * channels;
    const int64_t pixel = channels, line = x.padded() * channels;
    int64_t row = first / x.results, column = first % x.results;
    for (; count > 0; --count) {
      float* corner = padded + row * y.stride * line + column * x.stride * pixel;
      for (int64_t i = 0; i < y.window; ++i) {
        for (int64_t j = 0; j < runs; ++j, patch += length) {
          float* run = corner + i * y.dilation * line + j * x.dilation * pixel;
          along(length, [=](int64_t c, int64_t some) UQ_BODY { body(run + c, patch + c, some); });
        }
      }
      if (++column == x.results) column = 0, ++row;
    }
  }
};

}  // namespace uq::UQ_ISA
