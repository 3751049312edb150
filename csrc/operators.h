// The dispatcher kernels of a native backend: tensors in, one of problems.h's structs to `Backend::run`, tensors out.
//
// A Backend is constructed from the call's first tensor, and has `kAlignment`, the bytes to which it wants its inputs
// aligned. The schemas are in fastdet/ops, because they must exist when no native library does.
#pragma once

#include <torch/csrc/stable/library.h>

#include <optional>
#include <tuple>
#include <vector>

#include "tensors.h"
#include "yolo_math.h"

namespace fastdet {

template <class Backend>
class Operators {
  using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;
  using Five = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

  struct Call : Place {
    explicit Call(const Tensor& first) : Place(first, Backend::kAlignment), backend(first) {}
    Backend backend;
  };

  struct DetectionOptions {
    double score_threshold, iou_threshold;
    std::optional<int64_t> top_k;
    int64_t max_detections;
    bool class_agnostic;
  };

  template <class T>
  static T threshold(double value) {
    STD_TORCH_CHECK(value >= 0 && value <= 1, "iou_threshold must be in 0..1");
    return T(value);
  }

  static double checked_ratio(double ratio) {
    STD_TORCH_CHECK(ratio >= 0, "ratio must be at least 0");
    return ratio;
  }

  static std::vector<int64_t> with_last_two(Shape shape, int64_t rows, int64_t columns) {
    std::vector<int64_t> result(shape.begin(), shape.end() - 2);
    result.insert(result.end(), {rows, columns});
    return result;
  }

  template <class T>
  static Truths<T> read_truths(const Place& place, int64_t batch, Tensor& boxes, Tensor& labels) {
    const int64_t count = extent(boxes, 1);
    return {batch, count, place.read<T, Box<T>>(boxes, {batch, count, 4}, "boxes"),
            place.read<int64_t>(labels, {batch, count}, "labels")};
  }

  template <class T>
  static const Centred<T>* read_priors(const Place& place, Tensor& priors, int64_t count) {
    return place.read<T, Centred<T>>(priors, {count, 4}, "priors");
  }

  template <class T, class S>
  static SsdOutputs<T, S> read_ssd(const Place& place, Tensor& offsets, Tensor& logits, Tensor& priors, double centre,
                                   double size) {
    const int64_t batch = extent(logits, 0), count = extent(logits, 1), columns = extent(logits, 2);
    STD_TORCH_CHECK(columns > 0, "logits needs a background column");
    return {batch,
            count,
            columns,
            place.read<S>(offsets, {batch, count, 4}, "offsets"),
            place.read<S>(logits, {batch, count, columns}, "logits"),
            read_priors<T>(place, priors, count),
            {T(centre), T(size)}};
  }

  static YoloGrid read_grid(const Tensor& predictions, int64_t classes) {
    const int64_t depth = extent(predictions, 3);
    STD_TORCH_CHECK(classes >= 0 && classes < depth && (depth - classes) % kYoloBoxSlots == 0,
                    "predictions does not fit num_classes");
    return {extent(predictions, 0), extent(predictions, 1), classes, (depth - classes) / kYoloBoxSlots};
  }

  static std::array<int64_t, 4> shape_of(const YoloGrid& grid) {
    return {grid.batch, grid.size, grid.size, grid.classes + kYoloBoxSlots * grid.boxes};
  }

  template <class T>
  static YoloComparison<T> read_comparison(const Place& place, Tensor& predictions, Tensor& targets, int64_t classes,
                                           double coord_weight, double noobj_weight) {
    const YoloGrid grid = read_grid(predictions, classes);
    return {grid, place.read<T>(predictions, shape_of(grid), "predictions"),
            place.read<T>(targets, shape_of(grid), "targets"), T(coord_weight), T(noobj_weight)};
  }

  // Completes a detection problem with its options and results, and runs it.
  template <class T, class Problem>
  static Five detect(Call& call, Problem problem, int64_t batch, int64_t rows, int64_t classes,
                     const DetectionOptions& options) {
    const Place& place = call;
    const int64_t capacity = options.max_detections, top_k = at_most(options.top_k.value_or(rows), rows);
    STD_TORCH_CHECK(capacity >= 0 && top_k >= 0, "top_k and max_detections must be at least 0");
    STD_TORCH_CHECK(rows <= kMaxExtent / at_least<int64_t>(classes, 1), "an image has over ", kMaxExtent, " scores");
    Five result{place.create<T>({batch, capacity, 4}), place.create<T>({batch, capacity}),
                place.create<int64_t>({batch, capacity}), place.create<int64_t>({batch, capacity}),
                place.create<int64_t>({batch})};
    const auto& [boxes, scores, labels, indices, counts] = result;
    problem.detections = {T(options.score_threshold),
                          threshold<T>(options.iou_threshold),
                          top_k,
                          capacity,
                          options.class_agnostic,
                          write<Box<T>>(boxes),
                          write<T>(scores),
                          write<int64_t>(labels),
                          write<int64_t>(indices),
                          write<int64_t>(counts)};
    if (batch > 0) call.backend.run(problem);
    return result;
  }

  template <template <class> class Problem, template <class> class From, template <class> class To>
  static Tensor code_boxes(Tensor input, Tensor priors, double centre, double size) {
    return with_compute_type(input, [&]<class T>(T) {
      Call call(input);
      const Place& place = call;
      const int64_t count = extent(input, -2);
      const auto shape = with_last_two(input.sizes(), count, 4);
      const auto* from = place.read<T, From<T>>(input, shape, "boxes or offsets");
      const auto* centres = read_priors<T>(place, priors, count);
      Tensor output = place.create<T>(shape);
      if (const int64_t boxes = output.numel() / 4) {
        call.backend.run(Problem<T>{boxes / count, count, from, centres, {T(centre), T(size)}, write<To<T>>(output)});
      }
      return output;
    });
  }

  static Tensor encode_boxes(Tensor boxes, Tensor priors, double centre, double size) {
    return code_boxes<EncodeBoxes, Box, Centred>(boxes, priors, centre, size);
  }

  static Tensor decode_boxes(Tensor offsets, Tensor priors, double centre, double size) {
    return code_boxes<DecodeBoxes, Centred, Box>(offsets, priors, centre, size);
  }

  static Tensor box_iou(Tensor boxes1, Tensor boxes2) {
    return with_compute_type(boxes1, [&]<class T>(T) {
      Call call(boxes1);
      const Place& place = call;
      const int64_t rows = extent(boxes1, -2), columns = extent(boxes2, -2);
      const auto* first = place.read<T, Box<T>>(boxes1, with_last_two(boxes1.sizes(), rows, 4), "boxes1");
      const auto* second = place.read<T, Box<T>>(boxes2, with_last_two(boxes1.sizes(), columns, 4), "boxes2");
      Tensor iou = place.create<T>(with_last_two(boxes1.sizes(), rows, columns));
      if (const int64_t pairs = iou.numel()) {
        call.backend.run(BoxIou<T>{pairs / rows / columns, rows, columns, first, second, write<T>(iou)});
      }
      return iou;
    });
  }

  static Tensor nms(Tensor boxes, Tensor scores, std::optional<Tensor> groups, double iou_threshold) {
    return with_compute_type(boxes, [&]<class T>(T) {
      Call call(boxes);
      const Place& place = call;
      const int64_t count = extent(boxes, 0), stride = 1;
      int64_t kept_count = 0;
      Tensor kept = place.create<int64_t>({count});
      const Nms<T> problem{count,
                           place.read<T, Box<T>>(boxes, {count, 4}, "boxes"),
                           place.read<T>(scores, {count}, "scores"),
                           groups ? place.read<int64_t>(*groups, {count}, "groups") : nullptr,
                           threshold<T>(iou_threshold),
                           write<int64_t>(kept),
                           &kept_count};
      if (count > 0) call.backend.run(problem);
      AtenTensorHandle head;  // several times cheaper than narrow()
      TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(kept.get(), 1, &kept_count, &stride, 0, &head));
      return Tensor(head);
    });
  }

  static Tensor match_priors(Tensor priors, Tensor boxes, Tensor labels, double iou_threshold) {
    return with_compute_type(priors, [&]<class T>(T) {
      Call call(priors);
      const Place& place = call;
      const int64_t batch = extent(boxes, 0), count = extent(priors, 0);
      const Matching<T> matching{count, read_priors<T>(place, priors, count),
                                 read_truths<T>(place, batch, boxes, labels), threshold<T>(iou_threshold)};
      Tensor matches = place.create<int64_t>({batch, count});
      if (matches.numel() > 0) call.backend.run(MatchPriors<T>{matching, write<int64_t>(matches)});
      return matches;
    });
  }

  static Tensor mine_hard_negatives(Tensor loss, Tensor positive, double ratio) {
    return with_compute_type(loss, [&]<class T>(T) {
      Call call(loss);
      const Place& place = call;
      const int64_t batch = extent(loss, 0), count = extent(loss, 1);
      Tensor mined = place.create<uint8_t>({batch, count});
      const MineHardNegatives<T> problem{batch,
                                         count,
                                         place.read<T>(loss, {batch, count}, "loss"),
                                         place.read<uint8_t>(positive, {batch, count}, "positive"),
                                         checked_ratio(ratio),
                                         write<uint8_t>(mined)};
      if (mined.numel() > 0) call.backend.run(problem);
      return mined;
    });
  }

  static Four multibox_loss(Tensor offsets, Tensor logits, Tensor priors, Tensor boxes, Tensor labels,
                            double iou_threshold, double ratio, double centre, double size) {
    return with_storage_type(logits, [&]<class T, class S>(T, S) {
      Call call(logits);
      const Place& place = call;
      const auto outputs = read_ssd<T, S>(place, offsets, logits, priors, centre, size);
      const Matching<T> matching{outputs.prior_count, outputs.priors,
                                 read_truths<T>(place, outputs.batch, boxes, labels), threshold<T>(iou_threshold)};
      Four result{place.create<T>({}), place.create<T>({}), place.create<int32_t>({outputs.batch, outputs.prior_count}),
                  place.create<T>({})};
      const auto& [localization, confidence, roles, normalizer] = result;
      call.backend.run(MultiboxLoss<T, S>{outputs, matching, checked_ratio(ratio), write<T>(localization),
                                          write<T>(confidence), write<int32_t>(roles), write<T>(normalizer)});
      return result;
    });
  }

  static std::tuple<Tensor, Tensor> multibox_loss_backward(Tensor localization_gradient, Tensor confidence_gradient,
                                                           Tensor offsets, Tensor logits, Tensor priors, Tensor boxes,
                                                           Tensor labels, Tensor roles, Tensor normalizer,
                                                           double centre, double size) {
    return with_storage_type(logits, [&]<class T, class S>(T, S) {
      Call call(logits);
      const Place& place = call;
      const auto outputs = read_ssd<T, S>(place, offsets, logits, priors, centre, size);
      Tensor offsets_gradient = place.create<S>(offsets.sizes()), logits_gradient = place.create<S>(logits.sizes());
      const MultiboxLossBackward<T, S> problem{
          place.read<T>(localization_gradient, {}, "localization_gradient"),
          place.read<T>(confidence_gradient, {}, "confidence_gradient"),
          outputs,
          read_truths<T>(place, outputs.batch, boxes, labels),
          place.read<int32_t>(roles, {outputs.batch, outputs.prior_count}, "roles"),
          place.read<T>(normalizer, {}, "normalizer"),
          write<S>(offsets_gradient),
          write<S>(logits_gradient)};
      if (logits.numel() > 0) call.backend.run(problem);
      return std::tuple{offsets_gradient, logits_gradient};
    });
  }

  static Five multiclass_nms(Tensor boxes, Tensor scores, double score_threshold, double iou_threshold,
                             std::optional<int64_t> top_k, int64_t max_detections, bool class_agnostic) {
    return with_storage_type(scores, [&]<class T, class S>(T, S) {
      Call call(scores);
      const Place& place = call;
      const int64_t batch = extent(scores, 0), rows = extent(scores, 1), classes = extent(scores, 2);
      const MulticlassNms<T, S> problem{batch,
                                        rows,
                                        classes,
                                        place.read<T, Box<T>>(boxes, {batch, rows, 4}, "boxes"),
                                        place.read<S>(scores, {batch, rows, classes}, "scores"),
                                        {}};
      return detect<T>(call, problem, batch, rows, classes,
                       {score_threshold, iou_threshold, top_k, max_detections, class_agnostic});
    });
  }

  static Five ssd_detect(Tensor offsets, Tensor logits, Tensor priors, double centre, double size,
                         double score_threshold, double iou_threshold, std::optional<int64_t> top_k,
                         int64_t max_detections, bool class_agnostic) {
    return with_storage_type(logits, [&]<class T, class S>(T, S) {
      Call call(logits);
      const auto outputs = read_ssd<T, S>(call, offsets, logits, priors, centre, size);
      return detect<T>(call, SsdDetect<T, S>{outputs, {}}, outputs.batch, outputs.prior_count, outputs.columns - 1,
                       {score_threshold, iou_threshold, top_k, max_detections, class_agnostic});
    });
  }

  static Tensor yolo_targets(Tensor boxes, Tensor labels, int64_t classes, int64_t size, int64_t boxes_per_cell) {
    return with_compute_type(boxes, [&]<class T>(T) {
      Call call(boxes);
      const Place& place = call;
      STD_TORCH_CHECK(classes >= 0 && classes <= kMaxExtent && size >= 0 && boxes_per_cell > 0 &&
                          boxes_per_cell <= (kMaxExtent - classes) / kYoloBoxSlots,
                      "num_classes, grid_size or boxes_per_cell is out of range");
      const YoloGrid grid{extent(boxes, 0), size, classes, boxes_per_cell};
      const Truths<T> truths = read_truths<T>(place, grid.batch, boxes, labels);
      Tensor targets = place.create<T>(shape_of(grid));
      if (targets.numel() > 0) call.backend.run(YoloTargets<T>{grid, truths, write<T>(targets)});
      return targets;
    });
  }

  static Four yolo_loss(Tensor predictions, Tensor targets, int64_t classes, double coord_weight, double noobj_weight) {
    return with_compute_type(predictions, [&]<class T>(T) {
      Call call(predictions);
      const Place& place = call;
      const auto comparison = read_comparison<T>(place, predictions, targets, classes, coord_weight, noobj_weight);
      Four result{place.create<T>({}), place.create<T>({}), place.create<T>({}), place.create<T>({})};
      const auto& [localization, object, no_object, classification] = result;
      call.backend.run(YoloLoss<T>{
          comparison, {write<T>(localization), write<T>(object), write<T>(no_object), write<T>(classification)}});
      return result;
    });
  }

  static Tensor yolo_loss_backward(Tensor localization, Tensor object, Tensor no_object, Tensor classification,
                                   Tensor predictions, Tensor targets, int64_t classes, double coord_weight,
                                   double noobj_weight) {
    return with_compute_type(predictions, [&]<class T>(T) {
      Call call(predictions);
      const Place& place = call;
      const auto scalar = [&](Tensor& tensor) { return place.read<T>(tensor, {}, "a term's gradient"); };
      Tensor gradient = place.create<T>(predictions.sizes());
      const YoloLossBackward<T> problem{
          {scalar(localization), scalar(object), scalar(no_object), scalar(classification)},
          read_comparison<T>(place, predictions, targets, classes, coord_weight, noobj_weight),
          write<T>(gradient)};
      if (gradient.numel() > 0) call.backend.run(problem);
      return gradient;
    });
  }

  static Five yolo_detect(Tensor predictions, int64_t classes, double score_threshold, double iou_threshold,
                          std::optional<int64_t> top_k, int64_t max_detections, bool class_agnostic) {
    return with_compute_type(predictions, [&]<class T>(T) {
      Call call(predictions);
      const Place& place = call;
      const YoloGrid grid = read_grid(predictions, classes);
      STD_TORCH_CHECK(grid.size * grid.size <= kMaxExtent, "the grid has over ", kMaxExtent, " cells");
      const YoloDetect<T> problem{grid, place.read<T>(predictions, shape_of(grid), "predictions"), {}};
      return detect<T>(call, problem, grid.batch, grid.size * grid.size * grid.boxes, classes,
                       {score_threshold, iou_threshold, top_k, max_detections, class_agnostic});
    });
  }

 public:
  static void register_with(torch::stable::detail::StableLibrary& library) {
    library.impl("box_iou", TORCH_BOX(&box_iou));
    library.impl("encode_boxes", TORCH_BOX(&encode_boxes));
    library.impl("decode_boxes", TORCH_BOX(&decode_boxes));
    library.impl("nms", TORCH_BOX(&nms));
    library.impl("match_priors", TORCH_BOX(&match_priors));
    library.impl("mine_hard_negatives", TORCH_BOX(&mine_hard_negatives));
    library.impl("multibox_loss", TORCH_BOX(&multibox_loss));
    library.impl("multibox_loss_backward", TORCH_BOX(&multibox_loss_backward));
    library.impl("multiclass_nms", TORCH_BOX(&multiclass_nms));
    library.impl("ssd_detect", TORCH_BOX(&ssd_detect));
    library.impl("yolo_targets", TORCH_BOX(&yolo_targets));
    library.impl("yolo_loss", TORCH_BOX(&yolo_loss));
    library.impl("yolo_loss_backward", TORCH_BOX(&yolo_loss_backward));
    library.impl("yolo_detect", TORCH_BOX(&yolo_detect));
  }
};

}  // namespace fastdet
