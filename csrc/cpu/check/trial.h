// Random, hostile arrays for one run of the kernels, and a digest of what they wrote. The same seed gives the same
// arrays with every compiler and processor, so no library function may take part in making them.
#pragma once

#include <functional>
#include <initializer_list>
#include <limits>
#include <memory>
#include <vector>

#include "problems.h"

namespace fastdet::check {

class Trial {
 public:
  explicit Trial(uint64_t seed) : state_(seed) {}

  uint64_t below(uint64_t bound) {
    return ((state_ = state_ * 6364136223846793005 + 1442695040888963407) >> 24) % bound;
  }
  double fraction() { return below(1 << 24) * 0x1p-24; }

  // From 1 to 2^octaves, spread evenly over the octaves.
  int64_t size(int octaves) { return 1 + below(int64_t(1) << below(octaves + 1)); }
  int64_t size_or_zero(int octaves) { return below(16) ? size(octaves) : 0; }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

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
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    const double levels = one_of({0.0, 0.0, 4.0, 256.0}), special = one_of({0.0, 0.0, 0.002, 0.1});
    return array<S>(count, [&](int64_t index) {
      const double value = make(index);
      if (fraction() < special) {
        return S(one_of({__builtin_nan(""), kInfinity, -kInfinity, 0.0, -0.0, 3e38, -1e30, 1e-30, 1e-42}));
      }
      return S(levels ? int64_t(value * levels) / levels : value);
    });
  }

  template <class S>
  S* uniform(int64_t count, double low, double high) {
    return values<S>(count, [&](int64_t) { return low + (high - low) * fraction(); });
  }

  // Box or Centred rows: jittered copies of some objects whose sizes span up to 12 octaves.
  template <template <class> class Row, class T>
  const Row<T>* rows(int64_t count) {
    const int64_t objects = size(12);
    const int octaves = one_of({0, 2, 12});
    const double largest = one_of({0.01, 0.1, 0.9});
    const double* shapes = array<double>(4 * objects, [&](int64_t index) {
      const double value = fraction();
      return index % 4 < 2 ? value : value * largest / size(octaves);
    });
    const double* shape = nullptr;
    return reinterpret_cast<const Row<T>*>(values<T>(4 * count, [&](int64_t index) {
      if (index % 4 == 0) shape = shapes + 4 * below(objects);
      const bool is_far_corner = std::is_same_v<Row<T>, Box<T>> && index % 4 >= 2;
      return shape[index % 4] + (is_far_corner ? shape[index % 2] : 0) + 0.2 * fraction() * shape[2 + index % 2];
    }));
  }

  // An array of `count` Elements, each made of Scalars, that joins the digest.
  template <class Scalar, class Element = Scalar>
  Element* output(int64_t count = 1) {
    count *= sizeof(Element) / sizeof(Scalar);
    Scalar* scalars = array<Scalar>(count, [](int64_t) { return Scalar(77); });
    outputs_.push_back([=](uint64_t digest) {
      for (int64_t index = 0; index < count; ++index) {
        uint64_t bits = 0;
        if (scalars[index] == scalars[index]) {
          memcpy(&bits, scalars + index, sizeof(Scalar));
        } else
          bits = 1;  // processors differ in which NaN they make
        digest = mix(digest, bits);
      }
      return digest;
    });
    return reinterpret_cast<Element*>(scalars);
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
  uint64_t state_;
  std::vector<std::shared_ptr<void>> arrays_;
  std::vector<std::function<uint64_t(uint64_t)>> outputs_;
};

}  // namespace fastdet::check
