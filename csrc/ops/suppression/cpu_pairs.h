// batched_nms for small groups in which few boxes overlap.
#pragma once

#include "core/cpu/kernel.h"
#include "ops/suppression/problem.h"

namespace fastdet::FASTDET_ISA {

// It does not need the rows in order of score, so `start` can run while another thread sorts them. Either step returns
// false if the groups are too large or too crowded for this to be the faster way.
template <class T>
class PairwiseNms {
 public:
  explicit PairwiseNms(const Nms<T>& problem);

  // Orders the rows by group, and decides the first few groups.
  bool start();
  // Decides the others in parallel. Sets `survives[row]` to 1 or 0 for every row; to either for a NaN score.
  bool finish(uint8_t* survives);

 private:
  bool order_by_group();
  int64_t next_group(int64_t position) const;
  bool decide(int64_t begin, int64_t end);

  const Nms<T>& problem_;
  T cells_per_unit_ = 1;
  int64_t decided_ = 0;
  // By position in the order of groups.
  Buffer<uint32_t> rows_, group_ends_;
  Buffer<uint8_t> survives_;
};

}  // namespace fastdet::FASTDET_ISA
