// Random, hostile arrays for one run of the kernels, and a digest of what they wrote. The same seed gives the same
// arrays with every compiler and processor, so no library function may take part in making them. Draw
// arguments inside braces, which fix their order; a function's parentheses do not.
#pragma once

#include <functional>
#include <initializer_list>
#include <limits>
#include <memory>
#include <vector>

#include "core/problem.h"

namespace fastdet::check {

// A linear congruential generator.
class RandomNumbers {
 public:
  explicit RandomNumbers(uint64_t seed) : state_(seed) {}

  uint64_t below(uint64_t bound) {
    return ((state_ = state_ * 6364136223846793005 + 1442695040888963407) >> 24) % bound;
  }

 private:
  uint64_t state_;
};

class RandomInputs : public RandomNumbers {
 public:
  // The second seed chooses only strides, which must not change the digest. With 0, all arrays are contiguous.
  RandomInputs(uint64_t seed, uint64_t layout_seed)
      : RandomNumbers(seed), layouts_(mix(seed, layout_seed)), is_contiguous_(layout_seed == 0) {}

  double fraction() { return below(1 << 24) * 0x1p-24; }

  // From 1 to 2^octaves, spread evenly over the octaves.
  int64_t size(int octaves) { return 1 + below(int64_t(1) << below(octaves + 1)); }
  int64_t size_or_zero(int octaves) { return below(16) ? size(octaves) : 0; }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  double iou_threshold() { return one_of({0.0, 1e-4, 0.5, 1.0, fraction(), fraction()}); }

  // Exactly as long as asked, so that a sanitizer sees any overrun.
  template <class Element, class Make>
  Element* array(int64_t count, Make make) {
    const std::shared_ptr<Element[]> memory(new Element[count]);
    arrays_.push_back(memory);
    for (int64_t index = 0; index < count; ++index) memory[index] = make(index);
    return memory.get();
  }

  // `make`'s values, maybe rounded into ties, maybe with special ones among them.
  template <class S>
  S* values(int64_t count, const std::function<double(int64_t)>& make) {
    // torch's Half rounds a double once on aarch64, but by way of float elsewhere.
    using Wide = std::conditional_t<std::is_same_v<S, double>, double, float>;
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    const double levels = one_of({0.0, 0.0, 4.0, 256.0}), special = one_of({0.0, 0.0, 0.002, 0.1});
    return array<S>(count, [&](int64_t index) {
      const double value = make(index);
      if (fraction() < special) {
        return S(one_of({__builtin_nan(""), kInfinity, -kInfinity, 0.0, -0.0, 3e38, -1e30, 1e-30, 1e-42}));
      }
      return S(Wide(levels ? __builtin_trunc(value * levels) / levels : value));
    });
  }

  // A contiguous array's values, laid out with the axes in any order and perhaps with gaps.
  template <class Element, int Rank>
  Strided<const Element, Rank> strided(const Element* contiguous, const int64_t (&shape)[Rank]) {
    int axes[Rank];  // from the innermost
    for (int position = 0; position < Rank; ++position) axes[position] = Rank - 1 - position;
    for (int position = 1; position < Rank; ++position)
      std::swap(axes[position], axes[position - layout_below(position + 1)]);
    Strided<const Element, Rank> view;
    int64_t count = 1, stride = 1, last = 0;
    for (const int axis : axes) {
      view.strides[axis] = stride += layout_below(4) == 3;
      last += at_least<int64_t>(shape[axis] - 1, 0) * stride;
      stride *= shape[axis];
      count *= shape[axis];
    }
    Element* memory = array<Element>(count ? last + 1 : 0, [](int64_t) { return Element(77); });
    for (int64_t index = 0; index < count; ++index) {
      int64_t offset = 0;
      for (int64_t axis = Rank, rest = index; axis-- > 0; rest /= shape[axis])
        offset += rest % shape[axis] * view.strides[axis];
      memory[offset] = contiguous[index];
    }
    view.data = memory;
    return view;
  }

  // Now and then the first axis is expanded from one entry.
  template <class S, int Rank>
  Strided<const S, Rank> uniform(const int64_t (&shape)[Rank], double low, double high) {
    int64_t count = 1;
    for (const int64_t size : shape) count *= size;
    auto view = strided(values<S>(count, [&](int64_t) { return low + (high - low) * fraction(); }), shape);
    if (below(16) == 0) view.strides[0] = 0;
    return view;
  }

  template <class T>
  const T* scalar() {
    return uniform<T>({1}, 0, 2).data;
  }

  template <class T>
  Strided<const T, 3> boxes(int64_t batch, int64_t count) {
    return strided(rows<Box, T>(batch * count), {batch, count, 4});
  }

  template <class T>
  Strided<const T, 2> priors(int64_t count) {
    return strided(rows<Centred, T>(count), {count, 4});
  }

  // Some sets have labels that are out of range.
  template <class T>
  Truths<T> truths(int64_t batch, int64_t classes) {
    const int64_t count = size_or_zero(6), bad = below(8) == 0;
    const auto label = [&](int64_t) { return int64_t(below(classes + 1 + 9 * bad)) - 1 - 4 * bad; };
    return {batch, count, boxes<T>(batch, count), strided(array<int64_t>(batch * count, label), {batch, count})};
  }

  // An array of `count` Elements, each made of Scalars, that joins the digest.
  template <class Scalar, class Element = Scalar>
  Element* output(int64_t count = 1) {
    return reinterpret_cast<Element*>(
        digested<Scalar>(count * sizeof(Element) / sizeof(Scalar), [](int64_t index) { return index; }));
  }

  // The same for `Call::write_gradient`.
  template <class S>
  Strided<S, 3> gradient(int64_t batch, int64_t rows, int64_t channels) {
    const int64_t size = rows * channels;
    if (layout_below(2) == 0) return {output<S>(batch * size), {size, channels, 1}};
    const auto position = [=](int64_t index) {
      return index / size * size + index % channels * rows + index % size / channels;
    };
    return {digested<S>(batch * size, position), {size, 1, rows}};
  }

  uint64_t digest() const {
    uint64_t digest = 0;
    for (const auto& add_output : outputs_) digest = add_output(digest);
    return digest;
  }

  static uint64_t mix(uint64_t digest, uint64_t bits) {
    digest = (digest ^ bits) * 0x9e3779b97f4a7c15 + 1;
    return digest ^ digest >> 32;
  }

 private:
  uint64_t layout_below(uint64_t bound) { return is_contiguous_ ? 0 : layouts_.below(bound); }

  // Box or Centred rows: jittered copies of some objects whose sizes span up to 12 octaves.
  template <template <class> class Row, class T>
  const T* rows(int64_t count) {
    const int64_t objects = size(12);
    const int octaves = one_of({0, 2, 12});
    const double largest = one_of({0.01, 0.1, 0.9});
    const double* shapes = array<double>(4 * objects, [&](int64_t index) {
      const double value = fraction();
      return index % 4 < 2 ? value : value * largest / size(octaves);
    });
    const double* shape = nullptr;
    return values<T>(4 * count, [&](int64_t index) {
      if (index % 4 == 0) shape = shapes + 4 * below(objects);
      const bool is_far_corner = std::is_same_v<Row<T>, Box<T>> && index % 4 >= 2;
      return shape[index % 4] + (is_far_corner ? shape[index % 2] : 0) + 0.2 * fraction() * shape[2 + index % 2];
    });
  }

  template <class Scalar, class Position>
  Scalar* digested(int64_t count, Position position) {
    Scalar* scalars = array<Scalar>(count, [](int64_t) { return Scalar(77); });
    outputs_.push_back([=](uint64_t digest) {
      for (int64_t index = 0; index < count; ++index) {
        const Scalar value = scalars[position(index)];
        uint64_t bits = 0;
        memcpy(&bits, &value, sizeof value);
        digest = mix(digest, value == value ? bits : 1);  // processors differ in which NaN they make
      }
      return digest;
    });
    return scalars;
  }

  RandomNumbers layouts_;
  bool is_contiguous_;
  std::vector<std::shared_ptr<void>> arrays_;
  std::vector<std::function<uint64_t(uint64_t)>> outputs_;
};

// Adds a family's `template <class T, class S> void family(RandomInputs&)` to the checks.
#define FASTDET_CHECK(family)                                      \
  [[maybe_unused]] const bool family##_is_registered = add_family( \
      #family, {family<float, float>, family<double, double>, family<float, Half>, family<float, BFloat16>});

using Check = void (*)(RandomInputs&);
bool add_family(const char* name, std::vector<Check> by_dtype);

}  // namespace fastdet::check
