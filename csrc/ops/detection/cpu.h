// What the three detection operators share: all but where their scores and boxes come from.
#pragma once

#include "core/cpu/tiles.h"
#include "ops/detection/problem.h"

namespace fastdet::FASTDET_ISA {

// The rows that may have a score above the threshold, and the order keys of their highest scores or of bounds on them.
template <class T>
struct PassingRows {
  T threshold;
  Integer<T>* rows;
  OrderKey<T>* keys;
  int64_t count = 0;

  FASTDET_INLINE void add(Integers<T> numbers, Lanes<T> highest_scores, int64_t size) {
    const LaneSet lanes = lanes_where(highest_scores > threshold) & first_lanes<T>(size);
    store_packed(rows + count, numbers, lanes);
    store_packed(keys + count, order_keys<T>(highest_scores), lanes);
    count += size_of(lanes);
  }
};

template <class T>
struct Workspace {
  Lanes<T>* tile;     // room for `classes + 1` vectors
  Integer<T>* notes;  // by row of the image, for `find_passing` to leave to `scores`
};

// A batch of images, each with a box and a score per class in every row. Lists of rows may be of any length unless
// said otherwise.
template <class T>
class Predictions {
 public:
  Predictions(int64_t batch, int64_t rows, int64_t classes) : batch(batch), rows(rows), classes(classes) {}

  // Adds the rows from `begin` to `end` to `passing`, in order, and returns its new count.
  virtual int64_t find_passing(int64_t image, int64_t begin, int64_t end, Workspace<T> workspace,
                               PassingRows<T> passing) const = 0;
  // The scores of the list's first tile of rows, one vector per class, somewhere in the workspace. A score that
  // is not above the threshold may be given as -inf.
  virtual const Lanes<T>* scores(int64_t image, const Integer<T>* list, int64_t count,
                                 Workspace<T> workspace) const = 0;
  // Writes the rows' boxes for these classes to a Buffer.
  virtual void boxes(int64_t image, const Integer<T>* list, const int64_t* labels, int64_t count,
                     Box<T>* boxes) const = 0;

  const int64_t batch, rows, classes;

 protected:
  ~Predictions() = default;
};

template <class T>
void detect(const Predictions<T>& predictions, const Detections<T>& detections);

}  // namespace fastdet::FASTDET_ISA
