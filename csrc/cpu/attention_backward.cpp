// Recomputes the softmax for a strip of rows at a time, so forward saves nothing but its inputs
// and memory is linear in the sequence.
#include <vector>

#include "cpu/attention_head.h"

namespace pypto_ops::cpu {
namespace {

template <class T, class W>
class Strip {
  using A = Acc<T>;
  static constexpr bool kIsWide = std::is_same_v<W, A>;

 public:
  Strip(const AttentionArgs& args, const AttentionGradients& grads, int64_t rows)
      : args(args),
        grads(grads),
        widest(std::max(args.head_size, args.value_size)),
        queries(rows, words_in<W>(args.head_size)),
        out_grads(rows, words_in<W>(args.value_size)),
        query_pairs(kIsWide ? 0 : words_in<W>(rows), args.head_size),
        out_grad_pairs(kIsWide ? 0 : words_in<W>(rows), args.value_size),
        columns(round_up(words_in<W>(widest), kLanes<T>), kKeyBlock),
        keys(words_in<W>(kKeyBlock), args.head_size),
        rounded(kIsWide ? 0 : rows, kKeyBlock),
        query_grads(rows, args.head_size),
        weights(rows, args.keys),
        score_grads(rows, args.keys),
        key_share(kKeyBlock, args.head_size),
        value_share(kKeyBlock, args.value_size),
        blocks(divide_up(args.keys, kKeyBlock)) {}

  // `sums` has a row for each key, with its gradient and then its value's. `turns` may be null.
  void run(const Head<T>& head, int32_t strip, View<A> sums, std::atomic<int32_t>* turns) {
    const int64_t first = strip * grads.strip_rows, left = args.queries * args.group - first;
    const int64_t count = std::min(grads.strip_rows, left);
    read_rows(head, first, count);
    const int64_t width = score(head, first, count);
    for (int64_t i = 0; i < count; ++i) through_softmax(weights[i], score_grads[i], width);
    query_grads.clear(count);
    for (size_t b = 0; b < blocks.size(); ++b) {
      const Block block = blocks[b];
      if (block.size > 0) multiply_back(head, block, count);
      if (turns) {
        for (int32_t turn; (turn = turns[b].load()) != strip;) turns[b].wait(turn);
      }
      add_shares(sums.from(block.start), block.size);
      if (count == left) write_keys(head, sums, block.start);
      if (turns) {
        turns[b] = strip + 1;
        turns[b].notify_all();
      }
    }
    head.each_row(grads.query, first, count, [&](int64_t i, T* to) {
      narrow_row(to, query_grads[i], args.head_size, args.scale);
    });
  }

 private:
  // The keys of a block that the strip sees, and the column of `weights` and `score_grads` where
  // they begin.
  struct Block {
    int64_t start, size, column;
  };

  void read_rows(const Head<T>& head, int64_t first, int64_t count) {
    head.read_queries(queries, first, count);
    head.each_row(grads.out, first, count,
                  [&](int64_t i, const T* g) { pack_row(out_grads[i], g, args.value_size); });
    if constexpr (!kIsWide) {
      const auto elements = [](View<W> words) { return typed<const T>(untyped(words)); };
      pack_columns(query_pairs, elements(queries), count, args.head_size);
      pack_columns(out_grad_pairs, elements(out_grads), count, args.value_size);
    }
  }

  // Fills `weights` with scores and `score_grads` with the weights' gradients. Returns their width.
  int64_t score(const Head<T>& head, int64_t first, int64_t count) {
    int64_t start = 0, column = 0;
    for (Block& block : blocks) {
      const int64_t size = head.reach(first, count, start, std::min(kKeyBlock, args.keys - start));
      block = {start, size, column};
      if (size > 0) {
        pack_transposed(columns, head.per_key(args.key, start).read_only(), size, args.head_size);
        head.score(weights.from(0, column), queries, columns, count, size);
        head.mask(weights.from(0, column), first, count, start, size);
        pack_transposed(columns, head.per_key(args.value, start).read_only(), size,
                        args.value_size);
        multiply_words(score_grads.from(0, column), Write::assign, plain(out_grads),
                       columns.read_only(), count, words_in<W>(args.value_size), size);
      }
      start += kKeyBlock;
      column += round_up(size, kLanes<T>);
    }
    return column;
  }

  static void through_softmax(A* weight, A* grad, int64_t width) {
    const A top = largest_score(weight, width, kHidden<A>);
    const A share = reciprocal_or_zero(reduce_sum(exponentiate(weight, width, top)));
    Vec<T> weighted{};
    for (int64_t j = 0; j < width; j += kLanes<T>) {
      const Vec<T> p = load(weight + j) * share;
      store(weight + j, p);
      weighted += p == 0 ? p : p * load(grad + j);  // Padding lanes repeat a value that may be inf.
    }
    const A mean = reduce_sum(weighted);
    for (int64_t j = 0; j < width; j += kLanes<T>) {
      store(grad + j, load(weight + j) * (load(grad + j) - mean));
    }
  }

  // Adds to the queries' gradients, and finds the strip's share of the keys' and the values'.
  void multiply_back(const Head<T>& head, Block block, int64_t count) {
    const auto [start, size, column] = block;
    pack_columns(keys, head.per_key(args.key, start).read_only(), size, args.head_size);
    multiply_words(query_grads, Write::add,
                   plain(as_words<W>(score_grads.from(0, column), rounded, count, size)),
                   keys.read_only(), count, words_in<W>(size), args.head_size);
    const auto share = [&](View<A> to, View<A> left, View<W> right, int64_t width) {
      Factors<W> factors;
      if constexpr (kIsWide) {
        factors = transposed(left);
      } else {
        pack_columns(rounded, left.read_only(), count, block.size);
        factors = transposed(rounded);
      }
      multiply_words(to, Write::assign, factors, right.read_only(), block.size, words_in<W>(count),
                     width);
    };
    share(key_share, score_grads.from(0, column), kIsWide ? queries : query_pairs, args.head_size);
    share(value_share, weights.from(0, column), kIsWide ? out_grads : out_grad_pairs,
          args.value_size);
  }

  void add_shares(View<A> sums, int64_t size) const {
    const auto add = [](A* to, const A* from, int64_t width) {
      for_each_vec<A>(width, [=](int64_t i, int64_t n) __attribute__((always_inline)) {
        store(to + i, load(to + i, n) + load(from + i), n);
      });
    };
    for (int64_t j = 0; j < size; ++j) {
      add(sums[j], key_share[j], args.head_size);
      add(sums[j] + args.head_size, value_share[j], args.value_size);
    }
  }

  void write_keys(const Head<T>& head, View<A> sums, int64_t start) const {
    for (int64_t j = start; j < std::min(args.keys, start + kKeyBlock); ++j) {
      narrow_row(head.per_key(grads.key, j).data, sums[j], args.head_size,
                 kIsWide ? 1 : args.scale);
      narrow_row(head.per_key(grads.value, j).data, sums[j] + args.head_size, args.value_size);
    }
  }

  const AttentionArgs& args;
  const AttentionGradients& grads;
  const int64_t widest;
  // The pairs hold the same rows for products along them, if a word has two numbers.
  const Scratch<W> queries, out_grads, query_pairs, out_grad_pairs, columns, keys, rounded;
  const Scratch<A> query_grads, weights, score_grads, key_share, value_share;
  std::vector<Block> blocks;
};

// A strip waits only for one that was drawn before it. Nothing is allocated once a task is drawn,
// so every turn is passed on.
template <class T, class W>
PYPTO_SHARED void backward(const AttentionArgs& args, const AttentionGradients& grads,
                           std::atomic<int64_t>& next) {
  using A = Acc<T>;
  const int64_t heads = args.batch * args.key_heads, rows = args.queries * args.group;
  const int64_t strips = divide_up(rows, grads.strip_rows);
  const int64_t width = args.head_size + args.value_size;
  Strip<T, W> strip(args, grads, std::min(grads.strip_rows, rows));
  if (grads.turns) {
    const View<A> sums{static_cast<A*>(grads.sums), width};
    for (int64_t task; (task = next++) < heads * strips;) {
      const int64_t head = task % heads;
      strip.run({args, head}, task / heads, sums.from(head * args.keys),
                grads.turns + head * divide_up(args.keys, kKeyBlock));
    }
    return;
  }
  const Scratch<A> sums(args.keys, width);
  for (int64_t head; (head = next++) < heads;) {
    sums.clear(args.keys);
    for (int64_t s = 0; s < strips; ++s) strip.run({args, head}, s, sums, nullptr);
  }
}

}  // namespace

template <>
void attention_backward<kIsa>(const AttentionArgs& args, const AttentionGradients& grads,
                              std::atomic<int64_t>& next) {
  with_types(args, [&]<class T, class W>(T, W) { backward<T, W>(args, grads, next); });
}

}  // namespace pypto_ops::cpu
