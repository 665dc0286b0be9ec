// Online softmax: each row carries its largest score so far, and its sums relative to that score.
#include "cpu/attention/attention.h"

#include "cpu/attention/attention_head.h"
#include "cpu/products/dots.h"

namespace pypto_ops::cpu {
namespace {

constexpr int64_t kPrefetchKeys = 8;
// Keys before a window are left out in steps of whole registers, which changes no sum.
constexpr int64_t kSkipStep = 32;

template <class T, class W>
class Tile {
  using A = Acc<T>;
  static constexpr int64_t kLine = 64 / sizeof(T);

 public:
  // Backward packs the keys and must get bit-identical scores, so a forward for it packs them too.
  Tile(const AttentionArgs& args, int64_t rows, bool for_backward)
      : args(args),
        packs_keys((for_backward || is_worth_packing(args)) && !multiplies_picked(args)),
        packs_values(packs_keys || args.value_size % kLanes<T> != 0),
        queries(rows, words_in<W>(args.head_size)),
        keys(packs_keys ? words_in<W>(args.head_size) + 2 * kLanes<T> : 0, kKeyBlock),
        values(packs_values ? words_in<W>(kKeyBlock) : 0, args.value_size),
        weights(std::is_same_v<W, A> ? 0 : kScoredRows, words_in<W>(kKeyBlock)),
        sums(rows, args.value_size),
        totals(rows, kLanes<T>),
        scores(std::min(rows, kScoredRows), kKeyBlock) {}

  // Runs `count` rows from `first` against a range of the keys.
  void run(const Head<T>& head, int64_t first, int64_t count, Range share, bool takes_sinks) {
    head.read_queries(queries, first, count);
    sums.clear(count);
    totals.clear(count);
    std::fill_n(tops, count, kMasked<A>);
    for (int64_t i = 0; takes_sinks && i < count; ++i) {
      tops[i] = head.sink(first + i);
      totals[i][0] = tops[i] == kMasked<A> ? 0 : 1 + (tops[i] - tops[i]);  // NaN, unless finite.
    }
    const Range seen = head.seen_by(first, count);
    const int64_t end = std::min(share.end, seen.end);
    int64_t start = std::max(share.begin, head.block_start(seen.begin));
    for (; seen.size() > 0 && start < end; start = head.block_end(start)) {
      const int64_t size =
          head.reach(first, count, start, std::min(head.block_end(start), end) - start);
      if (size > 0) take_block(head, first, count, {start, start + size}, end);
    }
  }

  void write_result(int64_t row, T* to) const {
    narrow_row(to, sums[row], args.value_size, reciprocal_or_zero(total(row)));
  }

  void write_partial(int64_t row, A* to) const {
    to[0] = top(row);
    to[1] = total(row);
    std::copy_n(sums[row], args.value_size, to + 2);
  }

  A top(int64_t row) const { return tops[row]; }
  A total(int64_t row) const { return reduce_sum(load(totals[row])); }

 private:
  using Keys = Picked<const T>;

  void take_block(const Head<T>& head, int64_t first, int64_t count, Range block, int64_t end) {
    const Keys key = head.keys_of(args.key, block.begin);
    const Keys value = head.keys_of(args.value, block.begin);
    if (args.rotary.data) {
      pack_transposed(keys, value, block.size(), args.value_size);
      pack_transposed(keys.from(words_in<W>(args.head_size - args.rotary_size)),
                      head.keys_of(args.rotary, block.begin), block.size(), args.rotary_size);
    } else if (packs_keys) {
      pack_transposed(keys, key, block.size(), args.head_size);
    }
    if (packs_values) pack_columns(values, value, block.size(), args.value_size);
    for (int64_t row = 0; row < count; row += kScoredRows) {
      const int64_t rows = std::min(kScoredRows, count - row);
      const int64_t passed = head.seen_by(first + row, rows).begin - block.begin;
      const int64_t skip = std::max<int64_t>(passed, 0) / kSkipStep * kSkipStep;
      const int64_t reach =
          rows == count ? block.size() : head.reach(first + row, rows, block.begin, block.size());
      const int64_t size = reach - skip;
      if (size <= 0) continue;
      if (packs_keys) {
        head.score(scores, queries.from(row), keys.from(0, skip), rows, size);
      } else if constexpr (std::is_same_v<W, A>) {
        score_in_place(rows, key.from(skip), value.from(skip), size);
        head.template finish_scores<W>(scores, rows, size);
      } else {
        head.score_picked(scores, queries, block.begin, rows, size);
      }
      head.mask(scores, first + row, rows, block.begin + skip, size);
      weigh(row, rows, size);
      if (packs_values) {
        accumulate(row, rows, values.from(skip / kPerWord<W>), size);
      } else if constexpr (std::is_same_v<W, A>) {
        const int64_t next = head.block_end(block.begin);
        accumulate_in_place(rows, value.from(skip), size,
                            next < end ? head.keys_of(args.key, next) : key);
      } else {
        head.add_picked_rows(sums, as_words<W>(scores, weights, rows, size), args.value,
                             args.value_size, block.begin, rows, size);
      }
    }
  }

  void score_in_place(int64_t rows, Keys key, Keys value, int64_t size) {
    for (int64_t j = 0; j < size; j += kStreams) {
      Stream<A, T> streams[kStreams];
      for (int s = 0; s < kStreams; ++s) streams[s] = {key[std::min(j + s, size - 1)]};
      dot_rows(scores.from(0, j), queries.read_only(), rows, streams, args.head_size,
               key.picks ? 0 : kPrefetchKeys * key.all.pitch * sizeof(T));
      // The values are read down their columns, which the hardware prefetcher does not follow.
      for (int64_t k = j; k < j + kStreams; ++k) {
        for (int64_t i = 0; i < args.value_size; i += kLine) __builtin_prefetch(value[k] + i, 0, 2);
        if (key.picks) prefetch(key[k + kPrefetchKeys], args.head_size * sizeof(T));
      }
    }
  }

  // Turns scores into weights, and rescales the sums for each row's new largest score.
  void weigh(int64_t row, int64_t rows, int64_t size) {
    A new_tops[kScoredRows];
    for (int64_t i = 0; i < rows; ++i) new_tops[i] = largest_score(scores[i], size, tops[row + i]);
    for (int64_t i = 0; i < rows; ++i, ++row) {
      Vec<T> total = load(totals[row]);
      if (new_tops[i] != tops[row] && tops[row] != kMasked<A>) {
        const Vec<T> fade = exp(splat<T>(tops[row] - new_tops[i]));
        total *= fade;
        scale_row(sums[row], args.value_size, fade[0]);
      }
      tops[row] = new_tops[i];
      store(totals[row], total + exponentiate(scores[i], size, tops[row]));
    }
  }

  void accumulate(int64_t row, int64_t rows, View<W> packed, int64_t size) {
    multiply_words(sums.from(row), Write::add, plain(as_words<W>(scores, weights, rows, size)),
                   packed.read_only(), rows, words_in<W>(size), args.value_size);
  }

  // Memory would be idle meanwhile, so this fetches the first half of the next block of keys.
  void accumulate_in_place(int64_t rows, Keys value, int64_t size, Keys ahead) {
    for (int64_t j = 0; j < size; j += 2 * kPrefetchKeys) {
      for (int64_t k = 0; k < kPrefetchKeys; ++k)
        prefetch(ahead[j / 2 + k], args.head_size * sizeof(T));
      multiply_words(sums, Write::add, plain(scores.from(0, j)), value.from(j), rows,
                     std::min(2 * kPrefetchKeys, size - j), args.value_size);
    }
  }

  const AttentionArgs& args;
  const bool packs_keys, packs_values;
  const Scratch<W> queries, keys, values, weights;
  const Scratch<A> sums, totals, scores;
  A tops[kAttentionRows];
};

// Where split 0 of a head's row leaves its top, total and sums. The other splits follow.
template <class A>
View<A> partials_of(const AttentionArgs& args, const AttentionOutput& output, int64_t head,
                    int64_t row) {
  const View<A> all{static_cast<A*>(output.partials), args.value_size + 2};
  return all.from((head * args.queries * args.group + row) * output.splits);
}

template <class T, class W>
PYPTO_SHARED void forward(const AttentionArgs& args, const AttentionOutput& output,
                          std::atomic<int64_t>& next) {
  using A = Acc<T>;
  const int64_t rows = args.queries * args.group, splits = output.splits;
  const int64_t tiles = divide_up(rows, output.tile_rows);
  Tile<T, W> tile(args, std::min(rows, output.tile_rows), output.top.data != nullptr);
  for (int64_t task; (task = next++) < args.batch * args.key_heads * tiles * splits;) {
    const int64_t index = task / splits / tiles, split = task % splits;
    const Head<T> head(args, index);
    // Late rows of a causal head take longest, so they start first.
    const int64_t first = (tiles - 1 - task / splits % tiles) * output.tile_rows;
    const int64_t count = std::min(output.tile_rows, rows - first);
    const int64_t begin = head.block_start(args.seen().begin);
    const int64_t blocks = divide_up(args.seen().end - begin, kKeyBlock);
    const auto bound = [&](int64_t split) { return begin + blocks * split / splits * kKeyBlock; };
    tile.run(head, first, count, {bound(split), bound(split + 1)}, args.sinks && split == 0);
    head.each_row(output.out, first, count, [&](int64_t i, T* out) {
      if (splits == 1) return tile.write_result(i, out);
      tile.write_partial(i, partials_of<A>(args, output, index, first + i)[split]);
    });
    if (!output.top.data) continue;
    head.template each_row<A>(output.top, first, count, [&](int64_t i, A* top) {
      *top = std::max(tile.top(i), std::numeric_limits<A>::lowest());
    });
    head.template each_row<A>(output.total, first, count,
                              [&](int64_t i, A* total) { *total = tile.total(i); });
  }
}

template <class T>
PYPTO_SHARED void merge(const AttentionArgs& args, const AttentionOutput& output) {
  using A = Acc<T>;
  const Scratch<A> weights(1, output.splits);
  for (int64_t index = 0; index < args.batch * args.key_heads; ++index) {
    Head<T>(args, index).each_row(output.out, 0, args.queries * args.group, [&](int64_t i, T* out) {
      const View<A> parts = partials_of<A>(args, output, index, i);
      A *const weight = weights[0], total = 0;
      std::fill_n(weight, weights.pitch, kMasked<A>);
      for (int64_t s = 0; s < output.splits; ++s) weight[s] = parts[s][0];
      exponentiate(weight, output.splits, largest_score(weight, output.splits, kMasked<A>));
      for (int64_t s = 0; s < output.splits; ++s) total += weight[s] * parts[s][1];
      for_each_vec<T>(args.value_size, [&](int64_t j, int64_t n) {
        Vec<T> sum{};
        for (int64_t s = 0; s < output.splits; ++s) sum += weight[s] * load(parts[s] + 2 + j, n);
        store(out + j, sum * reciprocal_or_zero(total), n);
      });
    });
  }
}

}  // namespace

template <>
void attention<kIsa>(const AttentionArgs& args, const AttentionOutput& output,
                     std::atomic<int64_t>& next) {
  with_types(args, [&]<class T, class W>(T, W) { forward<T, W>(args, output, next); });
}

template <>
void attention_merge<kIsa>(const AttentionArgs& args, const AttentionOutput& output) {
  with_float(args.dtype, [&]<class T>(T) { merge<T>(args, output); });
}

}  // namespace pypto_ops::cpu
