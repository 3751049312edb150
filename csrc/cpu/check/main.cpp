// Runs every kernel on random problems without torch, so that it can run under sanitizers and emulators. All
// instruction sets and thread counts must write the same bits. The digest that it prints lets tools/check_kernels.py
// demand the same of other compilers and processors; the Python suite shows that those bits are right.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "../instruction_sets.h"
#include "../runtime.h"
#include "trial.h"
#include "yolo_math.h"

namespace fastdet {
namespace {

InstructionSet chosen_set;
int thread_count = 1;
thread_local bool is_worker = false;

}  // namespace

// Blocks are exact, and full of something else each run, so that reading what was never written changes the digest.
void* runtime::allocate(size_t bytes) {
  return memset(operator new(bytes, std::align_val_t(kLineBytes)), thread_count == 1 ? 0xff : 0x3f, bytes);
}
void runtime::release(void* memory) noexcept { operator delete(memory, std::align_val_t(kLineBytes)); }
void runtime::prefer_huge_pages(void*, size_t) {}

void runtime::run_in_parallel(int64_t count, int64_t, Piece piece, const void* context) {
  if (thread_count == 1 || is_worker) return piece(context, 0, count);
  std::vector<std::thread> threads;
  for (int64_t begin = 0, share = (count + thread_count - 1) / thread_count; begin < count; begin += share) {
    threads.emplace_back([=] { is_worker = true, piece(context, begin, at_most(begin + share, count)); });
  }
  for (std::thread& thread : threads) thread.join();
}

namespace check {
namespace {

// Braces fix the order in which random numbers are drawn; a function's arguments would not.
template <class T, class S>
class Problems : public Trial {
 public:
  using Trial::Trial;

  void geometry() {
    const int64_t batch = size(2), first = size(9), second = size(11);
    run(BoxIou<T>{batch, first, second, boxes(batch * first), boxes(batch * second),
                  output<T>(batch * first * second)});
    const int64_t count = batch * second;
    run(EncodeBoxes<T>{batch, second, boxes(count), priors(second), kVariances, output<T, Centred<T>>(count)});
    const auto* offsets = reinterpret_cast<const Centred<T>*>(uniform<T>(4 * count, -30, 30));
    run(DecodeBoxes<T>{batch, second, offsets, priors(second), kVariances, output<T, Box<T>>(count)});
  }

  void suppression() {
    const int64_t count = 4 * size(12) - below(4), group_count = size(10);
    const uint64_t step = one_of<uint64_t>({1, 1000, 0x9e3779b97f4a7c15});
    const int64_t* groups =
        below(2) ? nullptr : array<int64_t>(count, [&](int64_t) { return below(group_count) * step; });
    run(Nms<T>{count, boxes(count), uniform<T>(count, -1, 1), groups, threshold(), output<int64_t>(count),
               output<int64_t>()});
  }

  void training() {
    const auto outputs = ssd_outputs();
    const int64_t count = outputs.batch * outputs.prior_count;
    const Matching<T> matching{outputs.prior_count, outputs.priors, truths(outputs.batch, outputs.columns - 1),
                               threshold()};
    const double ratio = one_of({0.0, 0.5, 3.0, 1e9}), share = one_of({0.0, 0.02, 0.9});
    const MultiboxLoss<T, S> loss{outputs,    matching, ratio, output<T>(), output<T>(), output<int32_t>(count),
                                  output<T>()};
    run(loss);
    if (count == 0) return;
    run(MatchPriors<T>{matching, output<int64_t>(count)});
    run(MineHardNegatives<T>{outputs.batch, outputs.prior_count, uniform<T>(count, 0, 9),
                             array<uint8_t>(count, [&](int64_t) { return fraction() < share; }), ratio,
                             output<uint8_t>(count)});
    const int32_t* roles =
        below(4) ? loss.roles : array<int32_t>(count, [&](int64_t) { return int32_t(below(99)) - 9; });
    run(MultiboxLossBackward<T, S>{scalar(), scalar(), outputs, matching.truths, roles, loss.normalizer,
                                   output<S>(4 * count), output<S>(count * outputs.columns)});
  }

  void detection() {
    const auto outputs = ssd_outputs();
    const int64_t batch = outputs.batch, count = outputs.prior_count, classes = outputs.columns - 1;
    run(SsdDetect<T, S>{outputs, detections(batch, count)});
    run(MulticlassNms<T, S>{batch, count, classes, boxes(batch * count), uniform<S>(batch * count * classes, 0, 1),
                            detections(batch, count)});
  }

  void yolo() {
    const YoloGrid grid{size(5), size(3), size_or_zero(6), size(2)};
    const int64_t cells = grid.size * grid.size,
                  count = grid.batch * cells * (grid.classes + kYoloBoxSlots * grid.boxes);
    const YoloTargets<T> targets{grid, truths(grid.batch, grid.classes), output<T>(count)};
    run(targets);
    const YoloComparison<T> comparison{grid, uniform<T>(count, -0.1, 1.1), targets.targets, 5, 0.5};
    run(YoloLoss<T>{comparison, {output<T>(), output<T>(), output<T>(), output<T>()}});
    run(YoloLossBackward<T>{{scalar(), scalar(), scalar(), scalar()}, comparison, output<T>(count)});
    run(YoloDetect<T>{grid, comparison.predictions, detections(grid.batch, cells * grid.boxes)});
  }

 private:
  static constexpr Variances<T> kVariances{T(0.1), T(0.2)};

  template <class Problem>
  static void run(const Problem& problem) {
    run_on(chosen_set, problem);
  }

  const Box<T>* boxes(int64_t count) { return rows<Box, T>(count); }
  const Centred<T>* priors(int64_t count) { return rows<Centred, T>(count); }
  const T* scalar() { return uniform<T>(1, 0, 2); }
  T threshold() { return one_of({0.0, 1e-4, 0.5, 1.0, fraction(), fraction()}); }

  Truths<T> truths(int64_t batch, int64_t classes) {
    const int64_t count = size_or_zero(6), bad = below(8) == 0;
    return {batch, count, boxes(batch * count), array<int64_t>(batch * count, [&](int64_t) {
              return int64_t(below(classes + 1 + 9 * bad)) - 1 - 4 * bad;
            })};
  }

  SsdOutputs<T, S> ssd_outputs() {
    const int64_t batch = size(2), count = size_or_zero(12), columns = size(6);
    const double spread = one_of({1.0, 8.0, 120.0});
    return {batch,
            count,
            columns,
            uniform<S>(4 * batch * count, -3, 3),
            uniform<S>(batch * count * columns, -spread, spread),
            priors(count),
            kVariances};
  }

  Detections<T> detections(int64_t batch, int64_t row_count) {
    const int64_t capacity = size_or_zero(12), count = batch * capacity;
    return {T(one_of({-1.0, 0.0, 0.01, 0.5, 0.97})),
            threshold(),
            below(2) ? row_count : at_most(size_or_zero(10), row_count),
            capacity,
            below(3) == 0,
            output<T, Box<T>>(count),
            output<T>(count),
            output<int64_t>(count),
            output<int64_t>(count),
            output<int64_t>(batch)};
  }
};

template <class T, class S>
uint64_t digest_of(uint64_t seed) {
  Problems<T, S> problems(Trial::mix(seed, seed));
  problems.geometry();
  problems.suppression();
  problems.training();
  problems.detection();
  problems.yolo();
  return problems.digest();
}

int run_trials(int trials) {
  uint64_t (*const by_dtype[])(uint64_t) = {digest_of<float, float>, digest_of<double, double>, digest_of<float, Half>,
                                            digest_of<float, BFloat16>};
  uint64_t total = 0;
  for (int seed = 0; seed < trials; ++seed) {
    std::vector<uint64_t> digests;
    for (const InstructionSet set : supported_instruction_sets()) {
      for (const int threads : {1, 3}) {
        chosen_set = set;
        thread_count = threads;
        digests.push_back(by_dtype[seed % 4](seed));
        if (digests.back() == digests.front()) continue;
        std::fprintf(stderr, "Trial %d gives another result on %s with %d threads.\n", seed, name_of(set), threads);
        return 1;
      }
    }
    total = Trial::mix(total, digests.front());
  }
  std::printf("%016llx\n", static_cast<unsigned long long>(total));
  return 0;
}

}  // namespace
}  // namespace check
}  // namespace fastdet

int main(int count, char** arguments) { return fastdet::check::run_trials(count > 1 ? std::atoi(arguments[1]) : 100); }
