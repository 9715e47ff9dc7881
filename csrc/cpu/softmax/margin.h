// The steps of "margin" before and after its backward passes, for a few classes, with a row in each lane.
// The names are those of backends/reference/softmax/directions.py and template.py.
//
// The second kernel finds the directions again, which is cheaper than storing them.
#pragma once

#include "kernels.h"
#include "row_group.h"
#include "terms.h"

namespace uq::UQ_ISA {

constexpr double kRidge = 1e-3, kLeastSlope = 1e-3, kLeastRemainder = 1e-5, kLeastBulk = 1e-6;
constexpr int64_t kMarginTask = 64;  // rows

// W W^T + ridge I.
struct ClassGram {
  double at[kFewClasses][kFewClasses];

  explicit ClassGram(const MarginRows& in) {
    double trace = 0;
    for (int64_t i = 0; i < in.classes; ++i) {
      for (int64_t j = 0; j <= i; ++j) {
        const Array left = offset(in.weight, i * in.features), right = offset(in.weight, j * in.features);
        double total[1];
        row_sums(all_float32(in.weight), in.features, total,
                 [&](auto at, Lanes* sums) UQ_BODY { sums[0] = sums[0] + at.load(left) * at.load(right); });
        at[i][j] = at[j][i] = total[0];
      }
      trace += at[i][i];
    }
    for (int64_t i = 0; i < in.classes; ++i) at[i][i] += trace > 0 ? kRidge * trace / in.classes : 1;
  }
};

struct GroupDirections {
  Doubles logits[kFewClasses], slopes[kFewClasses];
  Flags is_live[kFewClasses];
  Doubles vectors[kFewDirections][kFewClasses], images[kFewDirections][kFewClasses];
  const int64_t classes, ranked, last;  // The last direction is the shift.

  // The ranked directions, as cotangents.
  GroupDirections(const MarginRows& in, RowGroup group)
      : classes(in.classes), ranked(in.ranked), last(in.ranked + in.random) {
    Doubles others[kFewClasses], top_value, second_value, total = {};
    for (int64_t c = 0; c < classes; ++c) others[c] = logits[c] = group.load(in.logits, classes, c);
    const Doubles top = take_largest(others, top_value);
    take_largest(others, second_value);
    for (int64_t c = 0; c < classes; ++c) {
      Lanes x = 0.0f;
      const Doubles below = top == double(c) ? -__builtin_inf() : logits[c] - second_value;
      for (int lane = 0; lane < kGroupRows; ++lane) x.v[0][lane] = below[lane];
      x = exponential(x);
      for (int lane = 0; lane < kGroupRows; ++lane) vectors[0][c][lane] = x.v[0][lane];
      total += vectors[0][c];
    }
    const Doubles inverse = -1.0 / total;
    for (int64_t c = 0; c < classes; ++c) {
      vectors[0][c] = top == double(c) ? 1.0 : total > 0.0 ? vectors[0][c] * inverse : 0.0;
    }
    for (int64_t k = 1; k < ranked; ++k) {
      Doubles value;
      const Doubles place = take_largest(others, value);
      for (int64_t c = 0; c < classes; ++c) {
        const Doubles difference = top == double(c) ? 1.0 : place == double(c) ? doubles(-1) : 0.0;
        vectors[k][c] = value > kMasked ? difference : 0.0;
      }
    }
  }

  // Adds the random directions and the shift, and multiplies the ranked ones by the slopes.
  void complete(const MarginRows& in, RowGroup group, const ClassGram& gram) {
    Doubles steepest = {}, count = {};
    for (int64_t c = 0; c < classes; ++c) {
      slopes[c] = in.slopes.data ? group.load(in.slopes, classes, c) : doubles(1);
      steepest = at_least(steepest, logits[c] > kMasked ? magnitude(slopes[c]) : 0.0);
    }
    for (int64_t c = 0; c < classes; ++c) {
      is_live[c] = (logits[c] > kMasked) & (magnitude(slopes[c]) > kLeastSlope * steepest);
      count += is_live[c] ? doubles(1) : 0.0;
      for (int64_t k = 0; k < ranked; ++k) vectors[k][c] *= slopes[c];
    }
    const Doubles share = 1.0 / at_least(count, doubles(1));
    for (int64_t c = 0; c < classes; ++c) vectors[last][c] = is_live[c] ? share : 0.0;
    for (int64_t k = ranked; k < last; ++k) {
      const float* draws = as_floats(in.draws) + (k - ranked) * classes;
      const double scale = 1 / __builtin_sqrt(classes);
      Doubles mean = {};
      for (int64_t c = 0; c < classes; ++c) mean += vectors[last][c] * double(draws[c]);
      for (int64_t c = 0; c < classes; ++c)
        vectors[k][c] = is_live[c] ? (double(draws[c]) - mean) * scale : 0.0;
    }
    for (int64_t k = 0; k <= last; ++k) {
      for (int64_t i = 0; i < classes; ++i) {
        Doubles image = {};
        for (int64_t j = 0; j < classes; ++j) image += gram.at[i][j] * vectors[k][j];
        images[k][i] = image;
      }
    }
    if (ranked < last) turn_from_margin();
  }

  UQ_INLINE Doubles total(int64_t k) const {
    Doubles found = {};
    for (int64_t c = 0; c < classes; ++c) found += vectors[k][c];
    return found;
  }

  UQ_INLINE Doubles norm(int64_t k) const { return dot(vectors[k], images[k], classes); }

 private:
  // The first place of the largest element, which then becomes -inf.
  UQ_INLINE Doubles take_largest(Doubles* x, Doubles& value) const {
    Doubles place = {};
    value = x[0];
    for (int64_t c = 1; c < classes; ++c)
      place = x[c] > value ? double(c) : place, value = at_least(value, x[c]);
    for (int64_t c = 0; c < classes; ++c) x[c] = place == double(c) ? -__builtin_inf() : x[c];
    return place;
  }

  // Takes from each random direction its part along the margin, after centring that.
  UQ_INLINE void turn_from_margin() {
    Doubles margin[kFewClasses], image[kFewClasses];
    const Doubles shift = total(0);
    for (int64_t c = 0; c < classes; ++c) {
      margin[c] = vectors[0][c] - shift * vectors[last][c], image[c] = images[0][c] - shift * images[last][c];
    }
    const Doubles size = dot(margin, image, classes);
    for (int64_t k = ranked; k < last; ++k) {
      const Doubles before = norm(k), part = size > 0.0 ? dot(vectors[k], image, classes) / size : 0.0;
      for (int64_t c = 0; c < classes; ++c)
        vectors[k][c] -= part * margin[c], images[k][c] -= part * image[c];
      const Flags is_left = norm(k) > kLeastRemainder * before;
      for (int64_t c = 0; c < classes; ++c) {
        vectors[k][c] = is_left ? vectors[k][c] : 0.0, images[k][c] = is_left ? images[k][c] : 0.0;
      }
    }
  }
};

// Calls body(group, its directions) for all rows.
template <class Body>
void for_each_group(const MarginRows& in, int threads, Body body) {
  for_each_range(in.rows, kMarginTask, threads, [=](int64_t, int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kGroupRows) {
      const RowGroup group{first, smaller(kGroupRows, end - first)};
      GroupDirections found(in, group);
      body(group, found);
    }
  });
}

void margin_directions(MarginRows in, Array cotangents, int threads) {
  // The ranked directions do not depend on the weight.
  if (in.passes <= in.ranked) in.features = 0;
  const ClassGram gram(in);
  for_each_group(in, threads, [&](RowGroup group, GroupDirections& found) {
    for (int64_t k = 0; k < in.passes; ++k) {
      if (k == in.ranked) found.complete(in, group, gram);
      for (int64_t c = 0; c < in.classes; ++c) {
        Doubles x = found.vectors[k][c];
        if (k >= in.ranked) x = found.is_live[c] ? x / found.slopes[c] : 0.0;
        group.store(offset(cotangents, k * in.rows * in.classes), in.classes, c, x);
      }
    }
  });
}

using DirectionTable = Doubles[kFewDirections][kFewDirections];

// The measured covariance, less the last layer's own share.
UQ_INLINE void load_table(const MarginRows& in, const MarginTable& measured, RowGroup group,
                          const GroupDirections& found, DirectionTable& table) {
  const int64_t classes = in.classes, passes = in.passes;
  for (int64_t k = 0; k < passes; ++k) {
    Doubles image[kFewClasses];
    for (int64_t i = 0; i < classes; ++i) {
      image[i] = Doubles{};
      if (measured.is_head_diagonal) {
        image[i] = group.load(measured.head, classes, i) * found.vectors[k][i];
      } else if (measured.head.data) {
        for (int64_t j = 0; j < classes; ++j) {
          image[i] += group.load(measured.head, classes * classes, i * classes + j) * found.vectors[k][j];
        }
      }
    }
    for (int64_t l = 0; l < passes; ++l) {
      table[k][l] =
          group.load(measured.table, passes * passes, k * passes + l) - dot(found.vectors[l], image, classes);
    }
    table[k][k] = at_least(table[k][k], Doubles{});
  }
}

inline Doubles on_line(Doubles margin, double offset, double slope) {
  for (int lane = 0; lane < kGroupRows; ++lane) {
    if (margin[lane] != 0) margin[lane] = __builtin_exp(offset + slope * __builtin_log(margin[lane]));
  }
  return margin;
}

// The variance over the template's, in the bulk and along the shift.
struct Levels {
  Doubles bulk, of_shift;

  UQ_INLINE Levels(const MarginRows& in, const MarginTable& measured, const GroupDirections& found,
                   const DirectionTable& table) {
    Doubles margin = {}, latest = {}, total = {}, used = {};
    for (int64_t k = 0; k < in.passes; ++k) {
      const Doubles norm = found.norm(k);
      latest = norm > 0.0 ? table[k][k] / norm : 0.0;
      if (k == 0) margin = latest;
      if (k >= in.ranked && k < found.last) total += latest, used += norm > 0.0 ? doubles(1) : 0.0;
    }
    bulk = measured.lines ? on_line(margin, measured.bulk_offset, measured.bulk_slope) : margin;
    bulk = used > 0.0 ? total / used : bulk;
    if (in.passes > found.last) {
      of_shift = latest;
      if (in.random == 0) bulk = latest;
    } else {
      of_shift = measured.lines > 1 ? on_line(margin, measured.shift_offset, measured.shift_slope) : bulk;
    }
    bulk = at_least(bulk, kLeastBulk * of_shift);
  }
};

// Makes the first `count` directions orthonormal under the template, by Gram-Schmidt. The table follows.
UQ_INLINE void whiten(GroupDirections& found, int64_t count, DirectionTable& table) {
  const int64_t classes = found.classes;
  for (int64_t k = 0; k < count; ++k) {
    const Doubles before = found.norm(k);
    // Direction k becomes `keep` times itself, less `part` times direction j.
    const auto combine = [&](Doubles keep, Doubles part, int64_t j) {
      for (int64_t c = 0; c < classes; ++c) {
        found.vectors[k][c] = keep * found.vectors[k][c] - part * found.vectors[j][c];
        found.images[k][c] = keep * found.images[k][c] - part * found.images[j][c];
      }
      for (int64_t l = 0; l < count; ++l) table[k][l] = keep * table[k][l] - part * table[j][l];
      for (int64_t l = 0; l < count; ++l) table[l][k] = keep * table[l][k] - part * table[l][j];
    };
    for (int64_t j = 0; j < k; ++j) combine(doubles(1), dot(found.vectors[k], found.images[j], classes), j);
    const Doubles norm = found.norm(k);
    combine(norm > kLeastRemainder * before ? 1.0 / square_root(norm) : 0.0, Doubles{}, k);
  }
}

void margin_covariance(MarginRows in, MarginTable measured, Array var, Array cov, int threads) {
  const ClassGram gram(in);
  const int64_t classes = in.classes;
  for_each_group(in, threads, [&](RowGroup group, GroupDirections& found) {
    found.complete(in, group, gram);
    DirectionTable table = {};
    load_table(in, measured, group, found, table);
    const auto [bulk, of_shift] = Levels(in, measured, found, table);
    // A shift that is larger than the template expects becomes part of it. A smaller one counts as measured.
    const Doubles shift = of_shift > bulk ? (of_shift / bulk - 1.0) * found.norm(found.last) : 0.0;
    const bool is_shift_fitted = measured.lines > 1 && in.passes <= found.last;
    const int64_t count = in.passes + is_shift_fitted;
    for (int64_t k = 0; k < count; ++k) {
      const int64_t source = k < in.passes ? k : found.last;
      const Doubles added = shift * found.total(source);
      for (int64_t c = 0; c < classes; ++c) {
        found.vectors[k][c] = found.vectors[source][c], found.images[k][c] = found.images[source][c] + added;
      }
    }
    whiten(found, count, table);
    if (is_shift_fitted) {
      for (int64_t k = 0; k < in.passes; ++k) table[k][in.passes] = table[in.passes][k] = Doubles{};
      table[in.passes][in.passes] = bulk < of_shift ? bulk : of_shift;
    }

    for (int64_t i = 0; i < classes; ++i) {
      Doubles excess[kFewDirections];  // Column i of (M - s I) A.
      for (int64_t k = 0; k < count; ++k) {
        excess[k] = -bulk * found.images[k][i];
        for (int64_t l = 0; l < count; ++l) excess[k] += table[k][l] * found.images[l][i];
      }
      for (int64_t j = 0; j <= i; ++j) {
        Doubles x = bulk * (gram.at[i][j] + shift);
        for (int64_t k = 0; k < count; ++k) x += excess[k] * found.images[k][j];
        if (measured.is_head_diagonal) {
          if (i == j) x += group.load(measured.head, classes, i);
        } else if (measured.head.data) {
          x += group.load(measured.head, classes * classes, i * classes + j);
        }
        const Flags is_masked = (found.logits[i] <= kMasked) | (found.logits[j] <= kMasked);
        x = is_masked ? 0.0 : x * found.slopes[i] * found.slopes[j];
        group.store(cov, classes * classes, i * classes + j, x);
        group.store(cov, classes * classes, j * classes + i, x);
        if (i == j) group.store(var, classes, i, at_least(x, Doubles{}));
      }
    }
  });
}

}  // namespace uq::UQ_ISA
