// Recomputes the softmax for a strip of rows at a time, so forward saves nothing but its inputs
// and memory is linear in the sequence.
#include <vector>

#include "cpu/attention_head.h"

namespace pypto_ops::cpu {
namespace {

constexpr int64_t kStripRows = 96;

template <class T>
class Strip {
  using A = Acc<T>;

 public:
  Strip(const AttentionArgs& args, const AttentionGradients& grads, int64_t rows)
      : args(args),
        grads(grads),
        queries(rows, args.head_size),
        out_grads(rows, args.value_size),
        query_grads(rows, args.head_size),
        key_grads(args.keys, args.head_size),
        value_grads(args.keys, args.value_size),
        weights(rows, args.keys),
        score_grads(rows, args.keys),
        columns(vectors_in<T>(std::max(args.head_size, args.value_size)) * kLanes<T>, kKeyBlock),
        keys(kKeyBlock, args.head_size) {}

  void run(const Head<T>& head) {
    key_grads.clear(args.keys);
    value_grads.clear(args.keys);
    const int64_t rows = args.queries * args.group;
    for (int64_t first = 0; first < rows; first += kStripRows) {
      const int64_t count = std::min(kStripRows, rows - first);
      head.read_queries(queries, first, count);
      head.each_row(grads.out, first, count,
                    [&](int64_t i, const T* g) { widen_row(out_grads[i], g, args.value_size); });
      const int64_t width = score(head, first, count);
      for (int64_t i = 0; i < count; ++i) through_softmax(weights[i], score_grads[i], width);
      accumulate(head, count);
      head.each_row(grads.query, first, count, [&](int64_t i, T* to) {
        narrow_row(to, query_grads[i], args.head_size, args.scale);
      });
    }
    for (int64_t j = 0; j < args.keys; ++j) {
      narrow_row(head.per_key(grads.key, j).data, key_grads[j], args.head_size);
      narrow_row(head.per_key(grads.value, j).data, value_grads[j], args.value_size);
    }
  }

 private:
  // Keys that the strip sees, and the column of `weights` and `score_grads` where they begin.
  struct Block {
    int64_t start, size, column;
  };

  // Fills `weights` with scores and `score_grads` with the weights' gradients. Returns their width.
  int64_t score(const Head<T>& head, int64_t first, int64_t count) {
    blocks.clear();
    int64_t column = 0;
    for (int64_t start = 0; start < args.keys; start += kKeyBlock) {
      const int64_t size = head.reach(first, count, start, std::min(kKeyBlock, args.keys - start));
      if (size == 0) continue;
      const auto product = [&](Rows<A> to, Rows<A> left, const Heads& right, int64_t depth) {
        widen_transposed<T>(columns, head.per_key(right, start).view(), size, depth);
        multiply(to.from(0, column), Write::assign, plain(left), columns.view(), count, depth,
                 size);
      };
      product(weights, queries, args.key, args.head_size);
      head.mask(weights.from(0, column), first, count, start, size);
      product(score_grads, out_grads, args.value, args.value_size);
      blocks.push_back({start, size, column});
      column += vectors_in<T>(size) * kLanes<T>;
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

  void accumulate(const Head<T>& head, int64_t count) {
    query_grads.clear(count);
    for (const auto [start, size, column] : blocks) {
      const Rows<T> key = head.per_key(args.key, start);
      for (int64_t j = 0; j < size; ++j) widen_row(keys[j], key[j], args.head_size);
      multiply(query_grads, Write::add, plain(score_grads.from(0, column)), keys.view(), count,
               size, args.head_size);
      multiply(key_grads.from(start), Write::add, transposed(score_grads.from(0, column)),
               queries.view(), size, count, args.head_size);
      multiply(value_grads.from(start), Write::add, transposed(weights.from(0, column)),
               out_grads.view(), size, count, args.value_size);
    }
  }

  const AttentionArgs& args;
  const AttentionGradients& grads;
  const Scratch<A> queries, out_grads, query_grads, key_grads, value_grads;
  const Scratch<A> weights, score_grads, columns, keys;
  std::vector<Block> blocks;
};

}  // namespace

template <>
void attention_backward<kIsa>(const AttentionArgs& args, const AttentionGradients& grads,
                              std::atomic<int64_t>& next) {
  with_float(args.dtype, [&]<class T>(T) {
    Strip<T> strip(args, grads, std::min(kStripRows, args.queries * args.group));
    for (int64_t task; (task = next++) < args.batch * args.key_heads;) strip.run({args, task});
  });
}

}  // namespace pypto_ops::cpu
