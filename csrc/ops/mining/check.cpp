// One random problem for tools/check_kernels.py.
#include "core/check/random_inputs.h"
#include "ops/mining/problem.h"

namespace fastdet::check {
namespace {

template <class T, class S>
void mining(RandomInputs& random) {
  const int64_t batch = random.size(2), prior_count = random.size(12), count = batch * prior_count;
  const double share = random.one_of({0.0, 0.02, 0.9});
  const uint8_t* positive = random.array<uint8_t>(count, [&](int64_t) { return random.fraction() < share; });
  run(MineHardNegatives<T>{
      .batch = batch,
      .prior_count = prior_count,
      .loss = random.uniform<T>({batch, prior_count}, 0, 9),
      .positive = random.strided(positive, {batch, prior_count}),
      .ratio = random.one_of({0.0, 0.5, 3.0, 1e9}),
      .mined = random.output<uint8_t>(count),
  });
}

FASTDET_CHECK(mining)

}  // namespace
}  // namespace fastdet::check
