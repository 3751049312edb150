#include "ops/coding/check.h"

#include "core/check/random_inputs.h"
#include "ops/coding/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void coding(RandomInputs& random) {
  const int64_t batch = random.size(4), count = random.size(11), values = batch * count * 4;
  const auto priors = random.priors<T>(count);
  run(EncodeBoxes<T>{{batch, count, random.boxes<T>(batch, count), priors, kVariances<T>, random.output<T>(values)}});
  run(DecodeBoxes<T>{
      {batch, count, random.uniform<T>({batch, count, 4}, -30, 30), priors, kVariances<T>, random.output<T>(values)}});
}

FASTDET_CHECK(coding)

}  // namespace
}  // namespace fastdet::check
