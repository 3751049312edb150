// The driver of core/elementwise.h. It works in chunks that fit the L1 cache. A chunk that is not a whole run of the
// compute type goes through a copy, so the formula's loop knows only one layout.
#pragma once

#include "core/cpu/tiles.h"
#include "core/cpu/wide_sum.h"
#include "core/elementwise.h"

namespace fastdet::FASTDET_ISA {

constexpr int64_t kChunkValues = 1024;
constexpr int64_t kCyclesPerChunk = 2 * kChunkValues;

template <class S>
void copy_values(const Operand& operand, Operand::Position position, int64_t count, S* copy) {
  const int64_t step = operand.strides[2];
  for (const S* end = copy + count; copy < end; position = operand.next_row(position)) {
    if constexpr (std::is_floating_point_v<S>) {
      const Strided<const S, 2> boxes{operand.address<S>({position.image, 0, 0}), {operand.strides[1], step}};
      // Rows of four go by tiles, but for the last few. Chunks start at whole rows of them.
      while (operand.columns == 4 && position.row + kLanes<S> < operand.rows && end - copy > 4 * kLanes<S>) {
        store_tile(reinterpret_cast<Box<S>*>(copy), load_tile<Box>(boxes, position.row, operand.rows));
        position.row += kLanes<S>;
        copy += 4 * kLanes<S>;
      }
    }
    const S* source = operand.address<S>(position);
    const int64_t run = at_most<int64_t>(operand.columns - position.column, end - copy);
    if (run == 4) {
      const S box[] = {source[0], source[step], source[2 * step], source[3 * step]};
      memcpy(copy, box, sizeof box);
    } else if (step == 1) {
      memcpy(copy, source, run * sizeof(S));
    } else if (step == 0) {
      fill(copy, run, *source);
    } else {
      for (int64_t index = 0; index < run; ++index) copy[index] = source[index * step];
    }
    copy += run;
  }
}

// The values of some items of an array, of which the last few may be padding.
template <class T>
class Chunk {
 public:
  Chunk(int64_t first, int64_t count, int64_t padded) : first_(first), count_(count), padded_(padded) {}

  const T* read(const Operand& operand) {
    const Operand::Position position = operand.position_of(first_);
    return with_storage<T>(operand.storage, [&]<class S>(S) -> const T* {
      const S* source = operand.address<S>(position);
      S narrow[std::is_same_v<S, T> ? 1 : kChunkValues];
      if (!operand.is_run(position, padded_)) {
        S* copy = std::is_same_v<S, T> ? reinterpret_cast<S*>(copy_) : narrow;
        copy_values(operand, position, count_, copy);
        fill(copy + count_, padded_ - count_, S{});
        source = copy;
      }
      if constexpr (std::is_same_v<S, T>) {
        return source;
      } else {
        for (int64_t index = 0; index < padded_; index += kLanes<T>) store(copy_ + index, load_as<T>(source + index));
        return copy_;
      }
    });
  }

  // Where to put the values for this contiguous array, which may be null. `flush` must follow.
  T* place_for(void* array, Storage storage) {
    return array && storage == Storage::kComputeType && count_ == padded_ ? static_cast<T*>(array) + first_ : copy_;
  }

  void flush(void* array, Storage storage) {
    if (!array || place_for(array, storage) != copy_) return;
    with_storage<T>(storage, [&]<class S>(S) {
      if constexpr (std::is_same_v<S, T>) {
        memcpy(static_cast<T*>(array) + first_, copy_, count_ * sizeof(T));
      } else {
        S narrow[kChunkValues];
        for (int64_t index = 0; index < padded_; index += kLanes<T>) store_as(narrow + index, load(copy_ + index));
        memcpy(static_cast<S*>(array) + first_, narrow, count_ * sizeof(S));
      }
    });
  }

  // Of the values that were put here for no array.
  T sum() {
    fill(copy_ + count_, padded_ - count_, T(0));
    return wide_sum([&](int part) FASTDET_LAMBDA {
      Lanes<T> sums = {};
      for (int64_t index = part * kLanes<T>; index < padded_; index += kWideLanes<T>) sums += load(copy_ + index);
      return sums;
    });
  }

 private:
  alignas(runtime::kLineBytes) T copy_[kChunkValues];
  int64_t first_, count_, padded_;
};

// The items of one chunk.
template <class Formula>
struct ChunkItems {
  using T = typename Formula::Scalar;
  static constexpr int64_t kWidth = Formula::kWidth, kMost = kChunkValues / kWidth;
  // A formula for numbers is one long chain of dependent steps. Interleaving several nearly doubles its speed.
  static constexpr int kTogether = kWidth == 1 ? 8 : 1;

  ChunkItems(int64_t chunk, int64_t items)
      : first(chunk * kMost),
        count(at_most(kMost, items - first)),
        padded(round_up(count, kTogether * kWideLanes<T>)) {}

  Chunk<T> with_width(int64_t width) const { return {first * width, count * width, padded * width}; }

  // Calls `write(item, compute(item))` for each vector's first item.
  template <class Compute, class Write>
  FASTDET_INLINE void for_each_vector(Compute compute, Write write) const {
    for (int64_t item = 0; item < padded; item += kTogether * kLanes<T>) {
      [&]<int... Step>(std::integer_sequence<int, Step...>) FASTDET_LAMBDA {
        const decltype(compute(0)) results[] = {compute(item + Step * kLanes<T>)...};
        (write(item + Step * kLanes<T>, results[Step]), ...);
      }(std::make_integer_sequence<int, kTogether>{});
    }
  }

  FASTDET_INLINE static auto load_at(const T* values, int64_t item) {
    if constexpr (kWidth == 1) {
      return load(values + item);
    } else {
      return load_tile(reinterpret_cast<const Box<T>*>(values) + item);
    }
  }

  FASTDET_INLINE static void store_at(T* values, int64_t item, Lanes<T> numbers) { store(values + item, numbers); }
  FASTDET_INLINE static void store_at(T* values, int64_t item, const BoxTile<T>& boxes) {
    store_tile(reinterpret_cast<Box<T>*>(values) + item, boxes);
  }

  int64_t first, count, padded;
};

template <class Formula>
void solve(const ElementwiseLoss<Formula>& problem) {
  using T = typename Formula::Scalar;
  using Items = ChunkItems<Formula>;
  const int64_t chunks = divide_up(problem.items, Items::kMost);
  T* const each = problem.reduction == Reduction::kNone ? problem.result : nullptr;
  if (each) runtime::prefer_huge_pages(each, problem.items * sizeof(T));
  const Buffer<T> sums(each ? 0 : chunks);
  parallel_for(chunks, kCyclesPerChunk, [&](int64_t begin, int64_t end) {
    const Formula formula = problem.formula;
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const Items items(chunk, problem.items);
      Chunk<T> firsts = items.with_width(Items::kWidth), seconds = items.with_width(Items::kWidth);
      Chunk<T> losses = items.with_width(1);
      const T *first = firsts.read(problem.first), *second = seconds.read(problem.second);
      T* loss = losses.place_for(each, Storage::kComputeType);
      items.for_each_vector(
          [&](int64_t item)
              FASTDET_LAMBDA { return formula.loss(Items::load_at(first, item), Items::load_at(second, item)); },
          [&](int64_t item, Lanes<T> values) FASTDET_LAMBDA { store(loss + item, values); });
      losses.flush(each, Storage::kComputeType);
      if (!each) sums[chunk] = losses.sum();
    }
  });
  if (problem.reduction == Reduction::kNone) return;
  double total = 0;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) total += sums[chunk];
  *problem.result = T(total / problem.divisor());
}

template <bool ForSecond, class Formula>
void write_gradients(const ElementwiseBackward<Formula>& problem, int64_t chunk) {
  using T = typename Formula::Scalar;
  using Items = ChunkItems<Formula>;
  const Formula formula = problem.formula;
  const T scale = T(1 / problem.divisor());
  const Items items(chunk, problem.items);
  // A gradient may overwrite the copy of its operand.
  Chunk<T> firsts = items.with_width(Items::kWidth), seconds = items.with_width(Items::kWidth);
  Chunk<T> upstreams = items.with_width(1);
  const T *first = firsts.read(problem.first), *second = seconds.read(problem.second);
  const T* upstream = upstreams.read(problem.upstream);
  T* by_first = firsts.place_for(problem.first_gradient, problem.first.storage);
  T* by_second = seconds.place_for(problem.second_gradient, problem.second.storage);
  items.for_each_vector(
      [&](int64_t item) FASTDET_LAMBDA {
        return formula.gradients(Items::load_at(first, item), Items::load_at(second, item),
                                 load(upstream + item) * scale);
      },
      [&](int64_t item, const auto& gradients) FASTDET_LAMBDA {
        Items::store_at(by_first, item, gradients.first);
        if constexpr (ForSecond) Items::store_at(by_second, item, gradients.second);
      });
  firsts.flush(problem.first_gradient, problem.first.storage);
  seconds.flush(problem.second_gradient, problem.second.storage);
}

template <class Formula>
void solve(const ElementwiseBackward<Formula>& problem) {
  const auto prefer_huge_pages = [&](void* gradient, Storage storage) {
    const size_t size = storage == Storage::kComputeType ? sizeof(typename Formula::Scalar) : sizeof(Half);
    if (gradient) runtime::prefer_huge_pages(gradient, problem.items * Formula::kWidth * size);
  };
  prefer_huge_pages(problem.first_gradient, problem.first.storage);
  prefer_huge_pages(problem.second_gradient, problem.second.storage);
  const auto write = problem.second_gradient ? write_gradients<true, Formula> : write_gradients<false, Formula>;
  parallel_for(divide_up(problem.items, ChunkItems<Formula>::kMost), kCyclesPerChunk, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) write(problem, chunk);
  });
}

}  // namespace fastdet::FASTDET_ISA
