// linear_assignment and match_queries, each in one launch with a block for each problem. match_queries works out a
// row of costs when the search needs it, which is about once for a trained network.
#include "core/cuda/geometry.cuh"
#include "core/cuda/softmax.cuh"
#include "ops/assignment/cuda_solver.cuh"

namespace fastdet::cuda {
namespace {

template <class T, class S>
__global__ void __launch_bounds__(kSolverBlock, 2)
    assignment_kernel(LinearAssignment<T, S> problem, SolverLayout layout) {
  const Strided<const S, 2> cost = problem.cost[blockIdx.x];
  const int64_t columns = problem.columns_of(blockIdx.x);
  Solver solver(layout, int(problem.row_count), int(problem.column_count),
                [=](int column) { return column < columns; });
  solver.solve([=](int row, int column) { return T(cost[row][column]); },
               problem.rows + blockIdx.x * problem.column_count);
}

template <class T, class S>
void solve(Device& device, const LinearAssignment<T, S>& problem) {
  const SolverLayout layout(device, problem.batch, problem.row_count, problem.column_count);
  device.launch(assignment_kernel<T, S>, problem.batch, layout.threads, problem, layout);
}

// `softmaxes` has room for every query of every problem, unless the cost is focal. `lanes` share a row of logits.
template <class T, class S>
__global__ void __launch_bounds__(kSolverBlock)
    matching_kernel(MatchQueries<T, S> problem, SolverLayout layout, Softmax<T>* softmaxes, int lanes) {
  const int64_t layer = blockIdx.x / problem.truths.batch, image = blockIdx.x % problem.truths.batch;
  const int queries = int(problem.query_count), classes = int(problem.classes);
  const Strided<const S, 2> logits = problem.logits[layer][image];
  const Strided<const T, 2> predicted = problem.predicted[layer][image], boxes = problem.truths.boxes[image];
  const Strided<const int64_t, 1> labels = problem.truths.labels[image];
  const MatchingCost<T> settings = problem.cost;

  if (!settings.is_focal) {
    softmaxes += blockIdx.x * problem.query_count;
    for (int first = 0; first < queries; first += blockDim.x / lanes) {
      const int query = first + threadIdx.x / lanes;
      const Softmax<T> softmax = row_softmax<T>(logits[at_most(query, queries - 1)], classes, lanes);
      if (query < queries && threadIdx.x % lanes == 0) softmaxes[query] = softmax;
    }
    __syncthreads();
  }

  const auto cost = [=](int query, int truth) {
    const int64_t label = labels[truth];
    const T logit = is_bad_label(label, classes) ? T(NAN) : T(logits[query][label]);
    const MatchedBox<T> a = in_both_formats(load_row<Box, T>(predicted, query), settings.is_centred);
    const MatchedBox<T> b = in_both_formats(load_row<Box, T>(boxes, truth), settings.is_centred);
    const T class_cost =
        settings.is_focal ? focal_cost(logit, settings.alpha, settings.gamma) : -softmaxes[query].probability(logit);
    return pair_cost(a, b, class_cost, settings);
  };
  Solver solver(layout, queries, int(problem.truths.count), [=](int truth) { return labels[truth] != -1; });
  solver.solve(cost, problem.queries + blockIdx.x * problem.truths.count);
}

template <class T, class S>
void solve(Device& device, const MatchQueries<T, S>& problem) {
  const int64_t problems = problem.layers * problem.truths.batch;
  const SolverLayout layout(device, problems, problem.query_count, problem.truths.count);
  Softmax<T>* softmaxes = problem.cost.is_focal ? nullptr : device.allocate<Softmax<T>>(problems * problem.query_count);
  device.launch(matching_kernel<T, S>, problems, layout.threads, problem, layout, softmaxes,
                lanes_per_row(problem.classes));
}

}  // namespace
}  // namespace fastdet::cuda

FASTDET_STORAGE_KERNELS(LinearAssignment)
FASTDET_STORAGE_KERNELS(MatchQueries)
