// What the three detection operators share: all but where their scores and boxes come from.
#pragma once

#include "tiles.h"

namespace fastdet::FASTDET_ISA {

// A batch of images, each with a box and a score per class in every row. Lists of rows may be of any length unless
// said otherwise, and `tile` is working memory for `classes + 1` vectors.
template <class T>
class Scene {
 public:
  Scene(int64_t batch, int64_t rows, int64_t classes) : batch(batch), rows(rows), classes(classes) {}

  // Writes `best[row]` from `begin` to `end`: the row's highest score, or anything not above the threshold if that is
  // not.
  virtual void rate_rows(int64_t image, int64_t begin, int64_t end, Lanes<T>* tile, T* best) const = 0;
  // The scores of at most a tile of rows, one vector per class, somewhere in `tile`.
  virtual const Lanes<T>* scores(int64_t image, const Integer<T>* list, int64_t count, Lanes<T>* tile) const = 0;
  // Writes the rows' boxes to a Buffer.
  virtual void boxes(int64_t image, const Integer<T>* list, int64_t count, Box<T>* boxes) const = 0;

  const int64_t batch, rows, classes;

 protected:
  ~Scene() = default;
};

template <class T>
void detect(const Scene<T>& scene, const Detections<T>& detections);

}  // namespace fastdet::FASTDET_ISA
