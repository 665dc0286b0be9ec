// A strip of query rows makes two passes over its keys. The first computes the attention weights
// and their gradients, and the second the gradients of queries, keys and values. Memory is linear
// in the sequence.
//
// The softmax's gradient needs each row's mean of the weights' gradients. Flash kernels take it
// from the rounded result, and lose the gradient of a sharp row. Here the first pass adds it up.
#include <vector>

#include "cpu/attention/attention_head.h"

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

// The most blocks of keys that one strip sees.
int64_t most_blocks(const AttentionArgs& args, const AttentionGradients& grads) {
  const int64_t all = divide_up(args.keys, kKeyBlock);
  return args.window ? std::min(all, (args.window + grads.strip_rows) / kKeyBlock + 2) : all;
}

// One block of keys, in the second pass of a strip.
struct Block {
  int64_t start, size;  // The strip sees `size` of its keys.
  bool is_done;         // No later strip adds to its gradients.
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
        sizes(most_blocks(args, grads)),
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
        score_grads(rows * sizes.size(), kKeyBlock),
        slopes(args.softcap ? rows * sizes.size() : 0, kKeyBlock) {}

  // Writes the queries' gradients. For each block of keys, calls take(block, multiply), where
  // multiply(keys, values, write) gives the strip's share of the gradients of the keys that it
  // sees.
  template <class Take>
  void run(const Head<T>& head, int64_t strip, Take take) {
    const int64_t first = strip * grads.strip_rows;
    const int64_t count = std::min(grads.strip_rows, args.queries * args.group - first);
    read_rows(head, first, count);
    const Range seen = head.seen_by(first, count);
    const Range blocks{seen.begin / kKeyBlock, divide_up(seen.end, kKeyBlock)};
    for (int64_t b = blocks.begin; b < blocks.end; ++b) {
      sizes[slot(b)] = head.reach(first, count, b * kKeyBlock, keys_in(b));
      if (sizes[slot(b)] > 0) weigh(head, b, first, count);
    }
    for (int64_t i = 0; i < count; ++i) means()[i] = reduce_sum(load(weighted[i]));
    if (grads.sinks.data) back_to_sinks(head, first, count);
    query_grads.clear(count);
    // The first and the last strip also visit the blocks that no strip sees, whose gradients are
    // zero.
    const bool is_last = first + count == args.queries * args.group;
    const int64_t end = is_last ? divide_up(args.keys, kKeyBlock) : blocks.end;
    const int64_t done = is_last ? end : head.seen_by(first + count, 1).begin / kKeyBlock;
    for (int64_t b = strip == 0 ? 0 : blocks.begin; b < end; ++b) {
      const int64_t size = blocks.begin <= b && b < blocks.end ? sizes[slot(b)] : 0;
      if (size > 0) back_to_queries(head, b, count);
      take(Block{b * kKeyBlock, size, b < done}, [&](View<A> keys, View<A> values, Write write) {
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
      narrow_row(head.per_key(grads.key, start + j).data, keys[j], args.head_size, key_factor());
      narrow_row(head.per_key(grads.value, start + j).data, values[j], args.value_size);
    }
  }

  // The factor that the keys' sums have yet to be multiplied by.
  A key_factor() const { return kIsWide ? 1 : args.scale; }

 private:
  int64_t slot(int64_t block) const { return block % sizes.size(); }
  View<A> part(View<A> all, int64_t block) const { return all.from(slot(block) * rows); }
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
    const int64_t start = block * kKeyBlock, size = sizes[slot(block)];
    const auto columns = [&](PackedBlocks<W>& packed, const Heads& tensor, int64_t depth) {
      return packed.get(head, block, [&](View<W> to) {
        pack_transposed(to, head.keys_of(tensor, start), keys_in(block), depth);
      });
    };
    const View<A> weight = part(weights, block), grad = part(score_grads, block);
    if (packs_keys) {
      head.score(weight, queries, columns(key_columns, args.key, args.head_size), count, size);
      multiply_words(grad, Write::assign, plain(out_grads),
                     columns(value_columns, args.value, args.value_size).read_only(), count,
                     words_in<W>(args.value_size), size);
    } else if constexpr (!kIsWide) {
      head.score_picked(weight, queries, start, count, size);
      dot_picked(grad, out_grads.read_only(), count, head.keys_of(args.value, start), size,
                 args.value_size, head.keys_after(start));
    }
    for (int64_t i = 0; args.softcap && i < count; ++i) {
      for (int64_t j = 0; j < size; j += kLanes<T>) {
        store(part(slopes, block)[i] + j, head.soft_cap().derivative(load(weight[i] + j)));
      }
    }
    head.mask(weight, first, count, start, size);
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

  void back_to_sinks(const Head<T>& head, int64_t first, int64_t count) const {
    head.template each_row<A>(grads.sinks, first, count, [&](int64_t i, A* to) {
      const A weight = std::exp(head.sink(first + i) - tops()[i]) * reciprocal_or_zero(totals()[i]);
      *to = -weight * means()[i];
    });
  }

  // Takes a block of `score_grads` through the softmax, and adds to the queries' gradients.
  void back_to_queries(const Head<T>& head, int64_t block, int64_t count) {
    const int64_t start = block * kKeyBlock, size = sizes[slot(block)];
    const View<A> weight = part(weights, block), grad = part(score_grads, block);
    for (int64_t i = 0; i < count; ++i) {
      A *const p = weight[i], *const row_grad = grad[i];
      const A mean = means()[i];
      for (int64_t j = 0; j < size; j += kLanes<T>) {
        store(row_grad + j, load(p + j) * (load(row_grad + j) - mean));
      }
      for (int64_t j = 0; args.softcap && j < size; j += kLanes<T>) {
        store(row_grad + j, load(row_grad + j) * load(part(slopes, block)[i] + j));
      }
    }
    const View<W> words = as_words<W>(grad, rounded, count, size);
    if (packs_keys) {
      const View<W> keys = key_rows.get(head, block, [&](View<W> to) {
        pack_columns(to, head.keys_of(args.key, start), keys_in(block), args.head_size);
      });
      multiply_words(query_grads, Write::add, plain(words), keys.read_only(), count,
                     words_in<W>(size), args.head_size);
    } else if constexpr (!kIsWide) {
      head.add_picked_rows(query_grads, words, args.key, args.head_size, start, count, size);
    }
  }

  // The transpose of a block of `left`, times `right`.
  void back_to_keys(View<A> to, Write write, View<A> left, View<W> right, int64_t block,
                    int64_t count, int64_t width) const {
    Factors<W> factors;
    if constexpr (kIsWide) {
      factors = transposed(part(left, block));
    } else {
      pack_columns(rounded, part(left, block).read_only(), count, sizes[slot(block)]);
      factors = transposed(rounded);
    }
    multiply_words(to, write, factors, right.read_only(), sizes[slot(block)], words_in<W>(count),
                   width);
  }

  const AttentionArgs& args;
  const AttentionGradients& grads;
  const bool packs_keys = !multiplies_picked(args);
  const int64_t rows;
  std::vector<int64_t> sizes;  // The keys that the strip sees of each block.
  PackedBlocks<W> key_columns, value_columns, key_rows;
  // The pairs hold the same rows for products along them, if a word has two numbers.
  const Scratch<W> queries, out_grads, query_pairs, out_grad_pairs, rounded;
  const Scratch<A> by_row, weighted, query_grads, weights, score_grads;
  const Scratch<A> slopes;  // Of the soft cap.
};

template <class T, class W>
PYPTO_SHARED void backward_by_heads(const AttentionArgs& args, const AttentionGradients& grads,
                                    std::atomic<int64_t>& next) {
  using A = Acc<T>;
  const int64_t strips = divide_up(args.queries * args.group, grads.strip_rows);
  Strip<T, W> strip(args, grads, strips > 1 ? most_blocks(args, grads) : 1);
  const Scratch<A> keys(args.keys, args.head_size), values(args.keys, args.value_size);
  for (int64_t index; (index = next++) < args.batch * args.key_heads;) {
    const Head<T> head(args, index);
    keys.clear(args.keys), values.clear(args.keys);
    for (int64_t s = 0; s < strips; ++s) {
      strip.run(head, s, [&](Block block, auto multiply) {
        const int64_t start = block.start;
        if (block.size > 0) multiply(keys.from(start), values.from(start), Write::add);
        if (block.is_done) strip.write_keys(head, start, keys.from(start), values.from(start));
      });
    }
  }
}

template <class A>
void add_rows(Picked<A> to, View<A> from, int64_t rows, int64_t width, A factor) {
  for (int64_t j = 0; j < rows; ++j) {
    A *const sums = to[j], *const share = from[j];
    if (to.picks) prefetch(to[j + 4], width * sizeof(A));
    for_each_vec<A>(width, [=](int64_t i, int64_t n) __attribute__((always_inline)) {
      store(sums + i, load(sums + i, n) + load(share + i) * factor, n);
    });
  }
}

// This cannot deadlock. A strip waits only for one that was started before it, and nothing is
// allocated, and so nothing throws, once a task has started.
template <class T, class W>
PYPTO_SHARED void backward_by_strips(const AttentionArgs& args, const AttentionGradients& grads,
                                     std::atomic<int64_t>& next) {
  using A = Acc<T>;
  const int64_t heads = args.batch * args.key_heads;
  const int64_t strips = divide_up(args.queries * args.group, grads.strip_rows);
  const View<A> sums{static_cast<A*>(grads.sums), args.head_size + args.value_size};
  const Scratch<A> key_share(kKeyBlock, args.head_size), value_share(kKeyBlock, args.value_size);
  Strip<T, W> strip(args, grads, heads == 1 && strips > 1 ? most_blocks(args, grads) : 1);
  for (int64_t task; (task = next++) < heads * strips;) {
    const int64_t index = task % heads;
    const Head<T> head(args, index);
    const auto in_turn = [&](int32_t keys, auto body) {
      const std::atomic<int32_t>& before = grads.passed[task - heads];
      for (int32_t now; (now = before.load()) < keys;) before.wait(now);
      body();
      grads.passed[task] = keys;
      grads.passed[task].notify_all();
    };
    strip.run(head, task / heads, [&](Block block, auto multiply) {
      if (block.size > 0) multiply(key_share, value_share, Write::assign);
      const int64_t last = std::min(block.start + kKeyBlock, args.keys) - 1;
      const Picked<A> keys =
          Picked<A>{sums.from(index * grads.sum_keys), args.picks}.from(block.start);
      const Picked<A> values = keys.from(0, args.head_size);
      in_turn((args.picks ? args.picks[last] : last) + 1, [&] {
        add_rows<A>(keys, key_share, block.size, args.head_size,
                    args.picks ? strip.key_factor() : 1);
        add_rows<A>(values, value_share, block.size, args.value_size, 1);
        if (block.is_done && !args.picks) strip.write_keys(head, block.start, keys.all, values.all);
      });
    });
    in_turn(kAllPassed, [] {});
  }
}

}  // namespace

template <>
void attention_backward<kIsa>(const AttentionArgs& args, const AttentionGradients& grads,
                              std::atomic<int64_t>& next) {
  with_types(args, [&]<class T, class W>(T, W) {
    (grads.passed ? backward_by_strips<T, W> : backward_by_heads<T, W>)(args, grads, next);
  });
}

}  // namespace pypto_ops::cpu
