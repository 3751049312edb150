// What a native backend implements: one `run` for each of these structs. operators.h fills them from tensors.
//
// Arrays are dense and of the stated shape; outputs arrive uninitialised. T, the compute type, is float or double.
// S, the type of large network outputs, is T, or with float also Half or BFloat16. Any size may be 0 unless the
// output is then empty, in which case `run` is not called. The values in the arrays are never to be trusted.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include "box_math.h"

namespace fastdet {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

template <class T>
struct BoxIou {
  int64_t batch, rows, columns;
  const Box<T>* boxes1;  // [batch, rows]
  const Box<T>* boxes2;  // [batch, columns]
  T* iou;                // [batch, rows, columns]
};

template <class T>
struct EncodeBoxes {
  int64_t batch, prior_count;
  const Box<T>* boxes;  // [batch, prior_count]
  const Centred<T>* priors;
  Variances<T> variances;
  Centred<T>* offsets;
};

template <class T>
struct DecodeBoxes {
  int64_t batch, prior_count;
  const Centred<T>* offsets;  // [batch, prior_count]
  const Centred<T>* priors;
  Variances<T> variances;
  Box<T>* boxes;
};

template <class T>
struct Nms {
  int64_t count;  // below 2^31
  const Box<T>* boxes;
  const T* scores;
  const int64_t* groups;  // null for one group
  T iou_threshold;        // in 0..1
  int64_t* kept;          // room for `count`
  int64_t* kept_count;    // in host memory
};

template <class T>
struct Truths {
  int64_t batch, count;   // count is below 2^31
  const Box<T>* boxes;    // [batch, count]
  const int64_t* labels;  // [batch, count]
};

template <class T>
struct Matching {
  int64_t prior_count;  // below 2^31
  const Centred<T>* priors;
  Truths<T> truths;
  T iou_threshold;  // in 0..1
};

template <class T>
struct MatchPriors {
  Matching<T> matching;
  int64_t* matches;  // [batch, prior_count]
};

template <class T>
struct MineHardNegatives {
  int64_t batch, prior_count;  // prior_count is below 2^31
  const T* loss;               // [batch, prior_count]
  const uint8_t* positive;
  double ratio;  // at least 0
  uint8_t* mined;
};

template <class T, class S>
struct SsdOutputs {
  int64_t batch, prior_count, columns;  // columns: the classes and, first, the background
  const S* offsets;                     // [batch, prior_count, 4]
  const S* logits;                      // [batch, prior_count, columns]
  const Centred<T>* priors;
  Variances<T> variances;
};

// A prior's role in the loss is its truth's column, or one of these.
constexpr int32_t kUnused = -1;
constexpr int32_t kMinedNegative = -2;

template <class T, class S>
struct MultiboxLoss {
  SsdOutputs<T, S> outputs;
  Matching<T> matching;
  double ratio;
  T* localization;
  T* confidence;
  int32_t* roles;  // [batch, prior_count]
  T* normalizer;   // max(positives, 1), or NaN if any label is bad; both losses are divided by it
};

template <class T, class S>
struct MultiboxLossBackward {
  const T* localization_gradient;
  const T* confidence_gradient;
  SsdOutputs<T, S> outputs;
  Truths<T> truths;
  const int32_t* roles;  // any value that is neither kMinedNegative nor a column of the truths means kUnused
  const T* normalizer;
  S* offsets_gradient;
  S* logits_gradient;
};

// The options and results of the three detection operators. Rows times classes is below 2^31.
template <class T>
struct Detections {
  T score_threshold, iou_threshold;
  int64_t top_k;  // at most the number of rows, which means no cut
  int64_t capacity;
  bool class_agnostic;
  Box<T>* boxes;  // [batch, capacity], as are the next three
  T* scores;
  int64_t* labels;
  int64_t* indices;
  int64_t* counts;  // [batch]
};

template <class T, class S>
struct MulticlassNms {
  int64_t batch, rows, classes;
  const Box<T>* boxes;  // [batch, rows]
  const S* scores;      // [batch, rows, classes]
  Detections<T> detections;
};

template <class T, class S>
struct SsdDetect {
  SsdOutputs<T, S> outputs;
  Detections<T> detections;
};

// Arrays on the grid are [batch, size, size, classes + 5 * boxes], with at least one box.
struct YoloGrid {
  int64_t batch, size, classes, boxes;
};

template <class T>
struct YoloTargets {
  YoloGrid grid;
  Truths<T> truths;
  T* targets;  // all NaN for an image with a bad label
};

// A cell has an object unless its target's first object slot equals 0.
template <class T>
struct YoloComparison {
  YoloGrid grid;
  const T* predictions;
  const T* targets;
  T coord_weight, noobj_weight;
};

template <class T>
struct YoloTerms {
  T localization, object, no_object, classification;
};

template <class T>
struct YoloLoss {
  YoloComparison<T> comparison;
  YoloTerms<T*> terms;  // divided by max(batch, 1)
};

template <class T>
struct YoloLossBackward {
  YoloTerms<const T*> term_gradients;
  YoloComparison<T> comparison;
  T* gradient;
};

template <class T>
struct YoloDetect {
  YoloGrid grid;
  const T* predictions;
  Detections<T> detections;
};

}  // namespace fastdet
