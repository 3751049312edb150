// Passes over a block of one image's logits [rows, classes], for losses that have a term for every row and class. Both
// run through memory in order, channels first or last, and give the same bits for any layout and vector width.
#pragma once

#include "core/cpu/tiles.h"

namespace fastdet::FASTDET_ISA {

// The most rows in a block. With channels first, each class is then a run of 4 kB.
constexpr int64_t kBlockRows = 1024;

// A logit's term is one long chain of dependent steps, so this many vectors are computed side by side.
constexpr int kInterleaved = 4;

// Gives each row a lane and each tile of rows a state, which starts at 0. Takes the classes in order, with
// `state = step(state, logits, first row, column)`. `tile` has room for a vector of each class.
template <class T, class S, class State, class Step>
FASTDET_INLINE void fold_classes(Strided<const S, 2> logits, int64_t count, int64_t classes, Lanes<T>* tile,
                                 State* states, Step step) {
  constexpr int64_t kTilesAhead = 2;
  const int64_t in_columns = logits.strides[0] == 1 ? count / kLanes<T> : 0;
  fill(states, in_columns, State());
  for (int64_t column = 0; column < classes && in_columns > 0; ++column) {
    const S* run = &logits[0][column];
    const S* next = run + (column + 1 < classes ? logits.strides[1] : 0);
    const auto stepped = [&](int64_t index) FASTDET_LAMBDA {
      const int64_t row = index * kLanes<T>;
      __builtin_prefetch(next + row);
      return step(states[index], load_as<T>(run + row), row, column);
    };
    int64_t index = 0;
    for (; index + kInterleaved <= in_columns; index += kInterleaved) {
      State together[kInterleaved];
#pragma GCC unroll 8
      for (int part = 0; part < kInterleaved; ++part) together[part] = stepped(index + part);
#pragma GCC unroll 8
      for (int part = 0; part < kInterleaved; ++part) states[index + part] = together[part];
    }
    for (; index < in_columns; ++index) states[index] = stepped(index);
  }
  for (int64_t row = in_columns * kLanes<T>; row < count; row += kLanes<T>) {
    consecutive_rows<T>(logits, row, count).read(classes, tile);
    // Memory would otherwise idle during the arithmetic.
    const S* ahead = logits[at_most(row + kTilesAhead * kLanes<T>, count - 1)].data;
    State state = State();
    int64_t column = 0;
    for (; column + kInterleaved <= classes; column += kInterleaved) {
#pragma GCC unroll 8
      for (int part = 0; part < kInterleaved; ++part) __builtin_prefetch(ahead + (column + part) * kLanes<T>);
#pragma GCC unroll 8
      for (int part = 0; part < kInterleaved; ++part) state = step(state, tile[column + part], row, column + part);
    }
    for (; column < classes; ++column) state = step(state, tile[column], row, column);
    states[row / kLanes<T>] = state;
  }
}

// Each row's sum of `term(logits, first row, column)`. `sums` has room for whole vectors.
template <class T, class S, class Term>
FASTDET_INLINE void sum_classes(Strided<const S, 2> logits, int64_t count, int64_t classes, Lanes<T>* tile, T* sums,
                                Term term) {
  Lanes<T> states[kBlockRows / kLanes<T>];
  fold_classes<T>(logits, count, classes, tile, states,
                  [=](Lanes<T> sum, Lanes<T> values, int64_t row, int64_t column)
                      FASTDET_LAMBDA { return sum + term(values, row, column); });
  memcpy(sums, states, round_up(count, kLanes<T>) * sizeof(T));
}

// In an order that no vector width changes.
template <class T>
double sum_in_double(const T* values, int64_t count) {
  constexpr int kChains = 16;
  double chains[kChains] = {}, sum = 0;
  int64_t first = 0;
  for (; first + kChains <= count; first += kChains) {
    for (int chain = 0; chain < kChains; ++chain) chains[chain] += values[first + chain];
  }
  for (; first < count; ++first) sum += values[first];
  for (const double chain : chains) sum += chain;
  return sum;
}

// Writes `function(values, first)` for each vector of a run.
template <class T, class S, class Function>
FASTDET_INLINE void map_run(Strided<const S, 1> values, int64_t count, S* output, Function function) {
  int64_t first = 0;
  if (values.strides[0] == 1 && count >= kLanes<T>) {
    for (; first + kInterleaved * kLanes<T> <= count; first += kInterleaved * kLanes<T>) {
      Lanes<T> results[kInterleaved];
#pragma GCC unroll 8
      for (int part = 0; part < kInterleaved; ++part) {
        const int64_t start = first + part * kLanes<T>;
        results[part] = function(load_as<T>(values.data + start), start);
      }
#pragma GCC unroll 8
      for (int part = 0; part < kInterleaved; ++part) store_as(output + first + part * kLanes<T>, results[part]);
    }
    for (; first < count; first += kLanes<T>) {
      const int64_t start = at_most(first, count - kLanes<T>);  // the last vector overlaps the one before
      store_as(output + start, function(load_as<T>(values.data + start), start));
    }
  }
  for (; first < count; first += kLanes<T>) {
    const auto address = [&](int lane) FASTDET_LAMBDA { return &values[at_most(first + lane, count - 1)]; };
    scatter_as<S>(function(gather_column<T>(address), first), at_most<int64_t>(count - first, kLanes<T>),
                  [&](int lane) FASTDET_LAMBDA { return output + first + lane; });
  }
}

// Writes `slope(logits) * (scale * class weight)` to the same rows of a `Call::write_gradient`. The weights may be
// null.
template <class T, class S, class Slope>
void write_class_slopes(Strided<const S, 2> logits, int64_t count, int64_t classes, T scale, const T* class_weights,
                        Strided<S, 2> gradient, Slope slope) {
  const auto scaled = [=](Lanes<T> values, int64_t) FASTDET_LAMBDA { return slope(values) * scale; };
  if (gradient.strides[1] != 1 || classes == 1) {
    for (int64_t column = 0; column < classes; ++column) {
      const T factor = class_weights ? scale * class_weights[column] : scale;
      const S* next = &logits[0][at_most(column + 1, classes - 1)];
      map_run<T, S>({&logits[0][column], {logits.strides[0]}}, count, &gradient[0][column],
                    [=](Lanes<T> values, int64_t first) FASTDET_LAMBDA {
                      __builtin_prefetch(next + first);
                      return slope(values) * factor;
                    });
    }
  } else if (class_weights) {
    for (int64_t row = 0; row < count; ++row) {
      map_run<T>(logits[row], classes, gradient[row].data, [=](Lanes<T> values, int64_t first) FASTDET_LAMBDA {
        return slope(values) * (scale * load_first(class_weights + first, classes - first));
      });
    }
  } else if (logits.strides[0] == classes && logits.strides[1] == 1) {
    map_run<T>(logits[0], count * classes, gradient.data, scaled);
  } else {
    for (int64_t row = 0; row < count; ++row) map_run<T>(logits[row], classes, gradient[row].data, scaled);
  }
}

}  // namespace fastdet::FASTDET_ISA
