// From Predictions to detections. One pass over the scores notes only each row's best, or a bound on it. Candidates are
// then drawn in bands of falling score, each from just the rows that reach it, and are sorted, decoded and suppressed
// band by band until the image is full. So an untrained network, whose every score passes, costs little more than a
// trained one.
#include "core/cpu/ordering.h"
#include "ops/detection/cpu.h"
#include "ops/suppression/cpu.h"

namespace fastdet::FASTDET_ISA {
namespace {

// The first band spans this many rows for each detection wanted, and each later one several times as many as the last,
// which keeps the cost of revisiting rows to a fraction of the whole.
constexpr int64_t kFirstBandRowsPerDetection = 2, kLeastBandRows = 64, kBandGrowth = 4;

// Threads share one image in chunks of this many rows. Each chunk's list has room for a vector's overrun.
constexpr int64_t kChunkRows = 512, kChunkRoom = kChunkRows + 16;

template <class T>
int64_t cycles_per_row(const Predictions<T>& predictions) {
  return 2 + divide_up(3 * predictions.classes, kLanes<T>);
}

// One thread's working memory.
template <class T>
class Detector {
 public:
  Detector(const Predictions<T>& predictions, const Detections<T>& options)
      : predictions_(predictions),
        options_(options),
        tile_(predictions.classes + 1),
        chunk_counts_(divide_up(predictions.rows, kChunkRows)),
        passing_keys_(divide_up(predictions.rows, kChunkRows) * kChunkRoom),
        passing_rows_(divide_up(predictions.rows, kChunkRows) * kChunkRoom),
        list_(predictions.rows),
        notes_(predictions.rows),
        taken_(predictions.classes) {}

  void detect(int64_t image) {
    image_ = image;
    kept_ = 0;
    open_classes_ = predictions_.classes;
    quota_ = options_.max_candidates;
    fill<int64_t>(taken_, predictions_.classes, 0);
    const int64_t passing = find_passing_rows();
    const Key lowest = order_key(options_.score_threshold) + 1;
    Key ceiling = order_key(kInfinity<T>);
    int64_t span = at_least(kFirstBandRowsPerDetection * at_most(options_.capacity, passing), kLeastBandRows);
    for (; passing > 0 && quota_ > 0 && kept_ < options_.capacity && open_classes_ > 0 && ceiling >= lowest;
         span *= kBandGrowth) {
      Key* spare = reinterpret_cast<Key*>(list_.data());
      const Key floor = span < passing ? cut_highest<Key>(passing_keys_, spare, passing, span).key : lowest;
      if (floor > ceiling) continue;
      const int64_t band_size = at_most(collect_band(passing, floor, ceiling), quota_);
      quota_ -= band_size;
      suppress_band(band_size);
      ceiling = floor - 1;
    }
  }

  // Writes the image's detections, and returns their number.
  int64_t write(int64_t first) const {
    for (int64_t index = 0; index < kept_; ++index) {
      options_.boxes[first + index] = boxes_[index];
      options_.scores[first + index] = scores_[index];
      options_.labels[first + index] = labels_[index];
      options_.indices[first + index] = rows_[index];
    }
    return kept_;
  }

 private:
  using Key = OrderKey<T>;
  static constexpr int kStep = kLanes<T>;

  // Lists the rows that have a candidate, with the keys of their best scores.
  int64_t find_passing_rows() {
    const int64_t chunks = divide_up(predictions_.rows, kChunkRows);
    parallel_for(chunks, kChunkRows * cycles_per_row(predictions_), [this](int64_t begin, int64_t end) {
      const PassingRows<T> passing{options_.score_threshold, passing_rows_ + begin * kChunkRoom,
                                   passing_keys_ + begin * kChunkRoom};
      const Buffer<Lanes<T>> tile(predictions_.classes + 1);
      fill<int64_t>(chunk_counts_ + begin, end - begin, 0);
      chunk_counts_[begin] = predictions_.find_passing(
          image_, begin * kChunkRows, at_most(end * kChunkRows, predictions_.rows), {tile, notes_}, passing);
    });
    int64_t passing = chunk_counts_[0];
    for (int64_t chunk = 1; chunk < chunks; passing += chunk_counts_[chunk++]) {
      memmove(passing_rows_ + passing, passing_rows_ + chunk * kChunkRoom, chunk_counts_[chunk] * sizeof(Key));
      memmove(passing_keys_ + passing, passing_keys_ + chunk * kChunkRoom, chunk_counts_[chunk] * sizeof(Key));
    }
    return passing;
  }

  // Fills `band_` with the candidates whose keys are in floor..ceiling, best first, and counts them. An entry's index
  // is row * classes + class.
  int64_t collect_band(int64_t passing, Key floor, Key ceiling) {
    int64_t listed = 0, count = 0;
    const Key* passing_keys = passing_keys_;
    Integer<T>*passing_rows = passing_rows_, *list = list_;
    for (int64_t first = 0; first < passing; first += kStep) {
      const LaneSet lanes = lanes_where(load(passing_keys + first) >= floor) & first_lanes<T>(passing - first);
      store_packed(list + listed, load(passing_rows + first), lanes);
      listed += size_of(lanes);
    }
    const int64_t classes = predictions_.classes, *taken = taken_;
    // A full class's candidates still count towards `max_candidates`, if that can run out.
    const int64_t top_k = options_.max_candidates < predictions_.rows * classes ? INT64_MAX : options_.top_k;
    for (int64_t first = 0; first < listed; first += kStep) {
      band_keys_.reserve(count + kStep * classes, count);
      band_indices_.reserve(count + kStep * classes, count);
      Key *keys = band_keys_, *indices = band_indices_;
      const Lanes<T>* scores = predictions_.scores(image_, list_ + first, listed - first, {tile_, notes_});
      const Lanes<Key> origins = Lanes<Key>(load(list_ + first)) * Key(classes);
      const LaneSet present = first_lanes<T>(listed - first);
      for (int64_t label = 0; label < classes; ++label) {
        if (taken[label] >= top_k) continue;
        const Lanes<Key> key = order_keys<T>(scores[label]);
        const LaneSet lanes = lanes_where(key - floor <= ceiling - floor) & present;  // lower keys wrap around
        store_packed(keys + count, ~key, lanes);
        store_packed(indices + count, origins + Key(label), lanes);
        count += size_of(lanes);
      }
    }
    band_.reserve(2 * count);
    for (int64_t first = 0; first < count; first += kStep) {
      store_entries<Key>(band_ + first, load(band_keys_ + first), load(band_indices_ + first));
    }
    sort<Key>(band_, band_ + count, count);
    return count;
  }

  // Runs NMS on the detections so far and the band's candidates, a share at a time: ties can make a band huge.
  void suppress_band(int64_t band_size) {
    const uint32_t classes = predictions_.classes;
    const int64_t top_k = options_.top_k;
    int64_t share = at_least(kBandGrowth * at_most(options_.capacity, band_size), kLeastBandRows);
    for (int64_t next = 0; next < band_size && kept_ < options_.capacity && open_classes_ > 0; share *= kBandGrowth) {
      const int64_t end = band_size - next < 2 * share ? band_size : next + share, room = kept_ + end - next;
      boxes_.reserve(room, kept_);
      scores_.reserve(room, kept_);
      labels_.reserve(room, kept_);
      rows_.reserve(room, kept_);
      ranked_.reserve(room);
      int64_t count = kept_;
      const Entry<Key>* band = band_;
      T* scores = scores_;
      int64_t *labels = labels_, *taken = taken_, filled_classes = 0;
      Integer<T>* rows = rows_;
      for (; next < end; ++next) {
        const uint32_t position = band[next].index, row = position / classes, label = position % classes;
        scores[count] = from_order_key<T>(~band[next].key);
        labels[count] = label;
        rows[count] = row;
        const int64_t rank_in_class = ++taken[label];
        count += rank_in_class <= top_k;
        filled_classes += rank_in_class == top_k;
      }
      open_classes_ -= filled_classes;
      if (count == kept_) continue;
      predictions_.boxes(image_, rows_ + kept_, labels_ + kept_, count - kept_, boxes_ + kept_);
      for (int64_t first = 0; first < count; first += kLanes<uint32_t>)
        store(ranked_ + first, counting_from<uint32_t>(first));
      const Strided<const int64_t, 1> groups{options_.class_agnostic || classes == 1 ? nullptr : labels_.data(), {1}};
      const int64_t kept =
          suppress<T>(as_matrix(boxes_.data()), groups, ranked_, count, options_.overlap, options_.capacity);
      for (; kept_ < kept; ++kept_) {
        const uint32_t from = ranked_[kept_];
        boxes_[kept_] = boxes_[from];
        scores_[kept_] = scores_[from];
        labels_[kept_] = labels_[from];
        rows_[kept_] = rows_[from];
      }
    }
  }

  const Predictions<T>& predictions_;
  const Detections<T>& options_;
  int64_t image_ = 0, kept_ = 0, open_classes_ = 0;
  int64_t quota_ = 0;  // how many more of the ranked candidates may take part
  Buffer<Lanes<T>> tile_;
  Buffer<int64_t> chunk_counts_;
  Buffer<Key> passing_keys_;
  Buffer<Integer<T>> passing_rows_, list_, notes_;
  Buffer<int64_t> taken_;  // by class, towards top_k
  Buffer<Key> band_keys_, band_indices_;
  Buffer<Entry<Key>> band_;
  // The detections so far, then the next candidates.
  Buffer<Box<T>> boxes_;
  Buffer<T> scores_;
  Buffer<int64_t> labels_;
  Buffer<Integer<T>> rows_;
  Buffer<uint32_t> ranked_;
};

template <class T>
void pad(const Detections<T>& detections, int64_t image, int64_t count) {
  const int64_t first = image * detections.capacity + count, spare = detections.capacity - count;
  detections.counts[image] = count;
  fill<Box<T>>(detections.boxes + first, spare, {});
  fill<T>(detections.scores + first, spare, 0);
  fill<int64_t>(detections.labels + first, spare, -1);
  fill<int64_t>(detections.indices + first, spare, -1);
}

}  // namespace

template <class T>
void detect(const Predictions<T>& predictions, const Detections<T>& detections) {
  if (predictions.rows == 0 || predictions.classes == 0 || detections.top_k == 0 || detections.capacity == 0) {
    for (int64_t image = 0; image < predictions.batch; ++image) pad(detections, image, 0);
    return;
  }
  parallel_for(predictions.batch, 10'000 + predictions.rows * cycles_per_row(predictions),
               [&](int64_t begin, int64_t end) {
                 Detector<T> detector(predictions, detections);
                 for (int64_t image = begin; image < end; ++image) {
                   detector.detect(image);
                   pad(detections, image, detector.write(image * detections.capacity));
                 }
               });
}

template void detect(const Predictions<float>&, const Detections<float>&);
template void detect(const Predictions<double>&, const Detections<double>&);

}  // namespace fastdet::FASTDET_ISA
