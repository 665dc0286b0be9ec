// A strip of rows goes through its keys twice: for the weights and their gradients, and then back
// through the products. Memory is linear in the sequence.
//
// The softmax's gradient needs each row's mean of the weights' gradients. Flash kernels take it
// from the rounded result, and lose the gradient of a sharp row. Here the first pass adds it up.
#include <vector>

#include "cpu/attention_head.h"

namespace pypto_ops::cpu {
namespace {

// One matrix of words for each block of a head's keys, which is packed when it is first wanted.
template <class W>
class PackedBlocks {
 public:
  // With one slot, each block takes the place of the last.
  PackedBlocks(int64_t slots, int64_t rows, int64_t columns)
      : rows(rows), words(slots * rows, columns), held(slots, {-1, -1}) {}

  template <class T, class Pack>
  View<W> get(const Head<T>& head, int64_t block, Pack pack) {
    const int64_t slot = block % held.size();
    const std::pair wanted{head.batch * head.args.key_heads + head.head, block};
    if (std::exchange(held[slot], wanted) != wanted) pack(words.from(slot * rows));
    return words.from(slot * rows);
  }

 private:
  const int64_t rows;
  const Scratch<W> words;
  std::vector<std::pair<int64_t, int64_t>> held;
};

template <class T, class W>
class Strip {
  using A = Acc<T>;
  static constexpr bool kIsWide = std::is_same_v<W, A>;

 public:
  // `slots` blocks of keys stay packed from one strip to the next.
  Strip(const AttentionArgs& args, const AttentionGradients& grads, int64_t slots)
      : args(args),
        grads(grads),
        rows(std::min(grads.strip_rows, args.queries * args.group)),
        sizes(divide_up(args.keys, kKeyBlock)),
        key_columns(slots, round_up(words_in<W>(args.head_size), kLanes<T>), kKeyBlock),
        value_columns(slots, round_up(words_in<W>(args.value_size), kLanes<T>), kKeyBlock),
        key_rows(slots, words_in<W>(kKeyBlock), args.head_size),
        queries(rows, words_in<W>(args.head_size)),
        out_grads(rows, words_in<W>(args.value_size)),
        query_pairs(kIsWide ? 0 : words_in<W>(rows), args.head_size),
        out_grad_pairs(kIsWide ? 0 : words_in<W>(rows), args.value_size),
        rounded(kIsWide ? 0 : rows, kKeyBlock),
        by_row(3, rows),
        weighted(rows, kLanes<T>),
        query_grads(rows, args.head_size),
        weights(rows * sizes.size(), kKeyBlock),
        score_grads(rows * sizes.size(), kKeyBlock) {}

  // Writes the queries' gradients. For each block of keys, calls take(start, size, multiply), where
  // multiply(keys, values, write) gives the strip's share of the gradients of `size` keys.
  template <class Take>
  void run(const Head<T>& head, int64_t strip, Take take) {
    const int64_t first = strip * grads.strip_rows;
    const int64_t count = std::min(grads.strip_rows, args.queries * args.group - first);
    read_rows(head, first, count);
    for (size_t b = 0; b < sizes.size(); ++b) {
      sizes[b] = head.reach(first, count, b * kKeyBlock, keys_in(b));
      if (sizes[b] > 0) weigh(head, b, first, count);
    }
    for (int64_t i = 0; i < count; ++i) means()[i] = reduce_sum(load(weighted[i]));
    query_grads.clear(count);
    for (size_t b = 0; b < sizes.size(); ++b) {
      if (sizes[b] > 0) back_to_queries(head, b, count);
      take(b * kKeyBlock, sizes[b], [&](View<A> keys, View<A> values, Write write) {
        back_to_keys(keys, write, score_grads, kIsWide ? queries : query_pairs, b, count,
                     args.head_size);
        back_to_keys(values, write, weights, kIsWide ? out_grads : out_grad_pairs, b, count,
                     args.value_size);
      });
    }
    head.each_row(grads.query, first, count, [&](int64_t i, T* to) {
      narrow_row(to, query_grads[i], args.head_size, args.scale);
    });
  }

  // Writes the block from `start`, given the sums over all strips from its first key on.
  void write_keys(const Head<T>& head, int64_t start, View<A> keys, View<A> values) const {
    for (int64_t j = 0; j < keys_in(start / kKeyBlock); ++j) {
      narrow_row(head.per_key(grads.key, start + j).data, keys[j], args.head_size,
                 kIsWide ? 1 : args.scale);
      narrow_row(head.per_key(grads.value, start + j).data, values[j], args.value_size);
    }
  }

 private:
  A* tops() const { return by_row[0]; }
  A* totals() const { return by_row[1]; }
  A* means() const { return by_row[2]; }
  int64_t keys_in(int64_t block) const {
    return std::min(kKeyBlock, args.keys - block * kKeyBlock);
  }

  void read_rows(const Head<T>& head, int64_t first, int64_t count) {
    head.read_queries(queries, first, count);
    head.each_row(grads.out, first, count,
                  [&](int64_t i, const T* g) { pack_row(out_grads[i], g, args.value_size); });
    if constexpr (!kIsWide) {
      const auto elements = [](View<W> words) { return typed<const T>(untyped(words)); };
      pack_columns(query_pairs, elements(queries), count, args.head_size);
      pack_columns(out_grad_pairs, elements(out_grads), count, args.value_size);
    }
    head.template each_row<A>(grads.top, first, count, [&](int64_t i, A* x) { tops()[i] = *x; });
    head.template each_row<A>(grads.total, first, count,
                              [&](int64_t i, A* x) { totals()[i] = *x; });
    weighted.clear(count);
  }

  // Fills a block of `weights`, and of `score_grads` with the weights' gradients.
  void weigh(const Head<T>& head, int64_t block, int64_t first, int64_t count) {
    const int64_t start = block * kKeyBlock, size = sizes[block];
    const auto columns = [&](PackedBlocks<W>& packed, const Heads& tensor, int64_t depth) {
      return packed.get(head, block, [&](View<W> to) {
        pack_transposed(to, head.per_key(tensor, start).read_only(), keys_in(block), depth);
      });
    };
    const View<A> weight = weights.from(block * rows), grad = score_grads.from(block * rows);
    head.score(weight, queries, columns(key_columns, args.key, args.head_size), count, size);
    head.mask(weight, first, count, start, size);
    multiply_words(grad, Write::assign, plain(out_grads),
                   columns(value_columns, args.value, args.value_size).read_only(), count,
                   words_in<W>(args.value_size), size);
    for (int64_t i = 0; i < count; ++i) {
      A *const scores = weight[i], *const row_grad = grad[i];
      const A top = tops()[i], share = reciprocal_or_zero(totals()[i]);
      Vec<T> sum = load(weighted[i]);
      for (int64_t j = 0; j < size; j += kLanes<T>) {
        const Vec<T> p = exp(load(scores + j) - top) * share;
        store(scores + j, p);
        sum +=
            p == 0 ? p : p * load(row_grad + j);  // Padding lanes repeat a value that may be inf.
      }
      store(weighted[i], sum);
    }
  }

  // Takes a block of `score_grads` through the softmax, and adds to the queries' gradients.
  void back_to_queries(const Head<T>& head, int64_t block, int64_t count) {
    const int64_t size = sizes[block];
    const View<A> weight = weights.from(block * rows), grad = score_grads.from(block * rows);
    for (int64_t i = 0; i < count; ++i) {
      A *const p = weight[i], *const row_grad = grad[i];
      const A mean = means()[i];
      for (int64_t j = 0; j < size; j += kLanes<T>) {
        store(row_grad + j, load(p + j) * (load(row_grad + j) - mean));
      }
    }
    const View<W> keys = key_rows.get(head, block, [&](View<W> to) {
      pack_columns(to, head.per_key(args.key, block * kKeyBlock).read_only(), keys_in(block),
                   args.head_size);
    });
    multiply_words(query_grads, Write::add, plain(as_words<W>(grad, rounded, count, size)),
                   keys.read_only(), count, words_in<W>(size), args.head_size);
  }

  // The transpose of a block of `left`, times `right`.
  void back_to_keys(View<A> to, Write write, View<A> left, View<W> right, int64_t block,
                    int64_t count, int64_t width) const {
    Factors<W> factors;
    if constexpr (kIsWide) {
      factors = transposed(left.from(block * rows));
    } else {
      pack_columns(rounded, left.from(block * rows).read_only(), count, sizes[block]);
      factors = transposed(rounded);
    }
    multiply_words(to, write, factors, right.read_only(), sizes[block], words_in<W>(count), width);
  }

  const AttentionArgs& args;
  const AttentionGradients& grads;
  const int64_t rows;
  std::vector<int64_t> sizes;  // The keys that the strip sees of each block.
  PackedBlocks<W> key_columns, value_columns, key_rows;
  // The pairs hold the same rows for products along them, if a word has two numbers.
  const Scratch<W> queries, out_grads, query_pairs, out_grad_pairs, rounded;
  const Scratch<A> by_row, weighted, query_grads, weights, score_grads;
};

template <class T, class W>
PYPTO_SHARED void backward_by_heads(const AttentionArgs& args, const AttentionGradients& grads,
                                    std::atomic<int64_t>& next) {
  using A = Acc<T>;
  const int64_t strips = divide_up(args.queries * args.group, grads.strip_rows);
  Strip<T, W> strip(args, grads, strips > 1 ? divide_up(args.keys, kKeyBlock) : 1);
  const Scratch<A> keys(args.keys, args.head_size), values(args.keys, args.value_size);
  for (int64_t index; (index = next++) < args.batch * args.key_heads;) {
    const Head<T> head(args, index);
    keys.clear(args.keys), values.clear(args.keys);
    for (int64_t s = 0; s < strips; ++s) {
      strip.run(head, s, [&](int64_t start, int64_t size, auto multiply) {
        if (size > 0) multiply(keys.from(start), values.from(start), Write::add);
        if (s == strips - 1) strip.write_keys(head, start, keys.from(start), values.from(start));
      });
    }
  }
}

template <class A>
void add_rows(View<A> to, View<A> from, int64_t rows, int64_t width) {
  for (int64_t j = 0; j < rows; ++j) {
    for_each_vec<A>(width, [=](int64_t i, int64_t n) __attribute__((always_inline)) {
      store(to[j] + i, load(to[j] + i, n) + load(from[j] + i), n);
    });
  }
}

// A strip waits only for one that was drawn before it. Nothing is allocated once a task is drawn,
// so every turn is passed on.
template <class T, class W>
PYPTO_SHARED void backward_by_strips(const AttentionArgs& args, const AttentionGradients& grads,
                                     std::atomic<int64_t>& next) {
  using A = Acc<T>;
  const int64_t heads = args.batch * args.key_heads, blocks = divide_up(args.keys, kKeyBlock);
  const int64_t strips = divide_up(args.queries * args.group, grads.strip_rows);
  const View<A> sums{static_cast<A*>(grads.sums), args.head_size + args.value_size};
  const Scratch<A> key_share(kKeyBlock, args.head_size), value_share(kKeyBlock, args.value_size);
  Strip<T, W> strip(args, grads, heads == 1 ? blocks : 1);
  for (int64_t task; (task = next++) < heads * strips;) {
    const int64_t index = task % heads;
    const int32_t s = task / heads;
    const Head<T> head(args, index);
    strip.run(head, s, [&](int64_t start, int64_t size, auto multiply) {
      if (size > 0) multiply(key_share, value_share, Write::assign);
      std::atomic<int32_t>& turn = grads.turns[index * blocks + start / kKeyBlock];
      for (int32_t now; (now = turn.load()) != s;) turn.wait(now);
      const View<A> keys = sums.from(index * args.keys + start);
      const View<A> values = keys.from(0, args.head_size);
      add_rows<A>(keys, key_share, size, args.head_size);
      add_rows<A>(values, value_share, size, args.value_size);
      if (s == strips - 1) strip.write_keys(head, start, keys, values);
      turn = s + 1;
      turn.notify_all();
    });
  }
}

}  // namespace

template <>
void attention_backward<kIsa>(const AttentionArgs& args, const AttentionGradients& grads,
                              std::atomic<int64_t>& next) {
  with_types(args, [&]<class T, class W>(T, W) {
    (grads.turns ? backward_by_strips<T, W> : backward_by_heads<T, W>)(args, grads, next);
  });
}

}  // namespace pypto_ops::cpu
