// One key head with its group of queries: where their rows lie, and which keys they see.
#pragma once

#include "cpu/attention/scores.h"
#include "cpu/products/picked_rows.h"
#include "cpu/shared/cap.h"

namespace pypto_ops::cpu {
namespace {

// Up to this many rows, keys and values are read in place. With more, a packed copy of each block
// pays off.
constexpr int64_t kFewRows = 8;

template <class A>
constexpr A kMasked = -std::numeric_limits<A>::infinity();

// A latent key is split between two tensors, so it is always packed.
inline bool is_worth_packing(const AttentionArgs& args) {
  return args.queries * args.group > kFewRows || args.rotary.data;
}

// Whether the products are those of picked_rows.h, forward and backward.
inline bool multiplies_picked(const AttentionArgs& args) {
  return kIsa == Isa::avx512 && args.picks && args.dtype == DType::bf16 && !args.rotary.data &&
         args.queries * args.group <= 2 * kFewRows && args.head_size % kPickedColumns == 0 &&
         args.value_size % kPickedColumns == 0 && uses(Extension::bf16_dots);
}

template <class Body>
void with_types(const AttentionArgs& args, Body&& body) {
  with_words(args.dtype, is_worth_packing(args) || multiplies_picked(args), body);
}

template <class A>
PYPTO_INLINE void scale_row(A* row, int64_t size, A factor) {
  for (int64_t i = 0; i < size; i += kLanes<A>) store(row + i, load(row + i) * factor);
}

template <class T>
PYPTO_SHARED void narrow_row(T* to, const Acc<T>* from, int64_t size, Acc<T> factor = 1) {
  for_each_vec<T>(size,
                  [=](int64_t i, int64_t n) { store(to + i, load(from + i, n) * factor, n); });
}

// Rows of weights or of their gradients as words. Unless they are already, they go into `room`.
template <class W>
View<W> as_words(View<Sum<W>> from, View<W> room, int64_t rows, int64_t size) {
  if constexpr (std::is_floating_point_v<W>) {
    return from;
  } else {
    round_to_bf16(room, from.read_only(), rows, size);
    return room;
  }
}

template <class T>
struct Head {
  using A = Acc<T>;

  const AttentionArgs& args;
  int64_t batch, head;

  Head(const AttentionArgs& args, int64_t index)
      : args(args), batch(index / args.key_heads), head(index % args.key_heads) {}

  // Calls body(i, data) on `count` rows of a tensor that has the queries' heads.
  template <class E = T, class Body>
  PYPTO_INLINE void each_row(const Heads& tensor, int64_t first, int64_t count, Body body) const {
    E* const base = static_cast<E*>(tensor.data) + batch * tensor.batch_step +
                    head * args.group * tensor.head_step;
    int64_t token = first / args.group, member = first % args.group;
    for (int64_t i = 0; i < count; ++i) {
      body(i, base + token * tensor.token_step + member * tensor.head_step);
      if (++member == args.group) member = 0, ++token;
    }
  }

  // The rows, from `start` on, of a tensor that has the keys' heads.
  View<T> per_key(const Heads& tensor, int64_t start) const {
    const int64_t entry = args.pages ? args.pages[start / args.page_size] : batch;
    T* const base = static_cast<T*>(tensor.data) + entry * tensor.batch_step;
    return View<T>{base + head * tensor.head_step, tensor.token_step}.from(
        args.pages ? start % args.page_size : start);
  }

  // The same, read-only, and indexed by the picks if there are any.
  Picked<const T> keys_of(const Heads& tensor, int64_t start) const {
    if (!args.picks) return {per_key(tensor, start).read_only(), nullptr};
    return {per_key(tensor, 0).read_only(), args.picks + start};
  }

  A sink(int64_t row) const {
    return static_cast<const A*>(args.sinks)[head * args.group + row % args.group];
  }

  Range seen_by(int64_t first, int64_t count) const {
    return args.seen_by(first / args.group, (first + count - 1) / args.group);
  }

  // Where the block that holds this key begins.
  int64_t block_start(int64_t key) const {
    return key - (args.pages ? key % args.page_size : key) % kKeyBlock;
  }

  // Where the block of keys from `start` ends. It never leaves its page.
  int64_t block_end(int64_t start) const {
    return start +
           (args.pages ? std::min(kKeyBlock, args.page_size - start % args.page_size) : kKeyBlock);
  }

  // How many keys from `start` on the causal mask shows to a row. It may be negative.
  int64_t shown(int64_t row, int64_t start) const {
    return args.past + row / args.group + 1 - start;
  }

  // Queries in floats are scaled here. In bf16 that would round them, so the scores are scaled
  // instead.
  template <class W>
  void read_queries(View<W> to, int64_t first, int64_t count) const {
    each_row(args.query, first, count, [&](int64_t i, const T* query) {
      pack_row(to[i], query, args.head_size);
      if constexpr (std::is_same_v<W, A>) scale_row<A>(to[i], args.head_size, args.scale);
    });
  }

  // The scores of those queries against `size` keys from pack_transposed.
  template <class W>
  void score(View<A> scores, View<W> queries, View<W> keys, int64_t count, int64_t size) const {
    multiply_words(scores, Write::assign, plain(queries), keys.read_only(), count,
                   words_in<W>(args.head_size), size);
    finish_scores<W>(scores, count, size);
  }

  // The same against the picked keys from `start`, while their values are fetched.
  void score_picked(View<A> scores, View<BF16x2> queries, int64_t start, int64_t count,
                    int64_t size) const {
    dot_picked(scores, queries.read_only(), count, keys_of(args.key, start), size, args.head_size,
               keys_of(args.value, start));
    finish_scores<BF16x2>(scores, count, size);
  }

  // Adds the picked rows of `tensor` from `start`, by these factors, to `count` rows of sums.
  void add_picked_rows(View<A> sums, View<BF16x2> factors, const Heads& tensor, int64_t width,
                       int64_t start, int64_t count, int64_t size) const {
    add_picked(sums, factors.read_only(), count, keys_of(tensor, start), size, width,
               keys_after(start));
  }

  // The picked keys after the block from `start`, to be fetched.
  Picked<const T> keys_after(int64_t start) const {
    return keys_of(args.key, std::min(start + kKeyBlock, args.keys));
  }

  // Turns the queries' products into scores.
  template <class W>
  void finish_scores(View<A> scores, int64_t count, int64_t size) const {
    if constexpr (!std::is_same_v<W, A>) {
      for (int64_t i = 0; i < count; ++i) scale_row<A>(scores[i], size, args.scale);
    }
    cap(scores, count, size);
  }

  // For scores that have their scale.
  Cap<A> soft_cap() const {
    Cap<A> cap(args);
    cap.scale = 1;
    return cap;
  }

  PYPTO_SHARED void cap(View<A> scores, int64_t count, int64_t size) const {
    const Cap<A> capped = soft_cap();
    for (int64_t i = 0; args.softcap && i < count; ++i) {
      for (int64_t j = 0; j < size; j += kLanes<A>) {
        store(scores[i] + j, capped(first_lanes(load(scores[i] + j), size - j)));
      }
    }
  }

  // How many of the `size` keys from `start` these rows need. They see none of the rest.
  PYPTO_SHARED int64_t reach(int64_t first, int64_t count, int64_t start, int64_t size) const {
    if (args.is_causal) {
      size = std::clamp<int64_t>(shown(first + count - 1, start), 0, size);
      if (args.window && shown(first, start) - args.window >= size) return 0;
    }
    if (!args.mask.data || args.mask_dtype != DType::u8 || args.mask_key_step != 1) return size;
    uint8_t seen[kKeyBlock] = {};
    each_row<uint8_t>(args.mask, first, count, [&](int64_t, const uint8_t* mask) {
      for (int64_t j = 0; j < size; ++j) seen[j] |= mask[start + j];
    });
    while (size > 0 && !seen[size - 1]) --size;
    return size;
  }

  // Applies the masks and the window to the scores of `size` keys from `start`, and hides the rest
  // of the last register.
  PYPTO_SHARED void mask(View<A> scores, int64_t first, int64_t count, int64_t start,
                         int64_t size) const {
    if (args.mask.data && args.mask_dtype == DType::u8) {
      each_mask_row<uint8_t>(first, count, start, size, [&](int64_t i, const uint8_t* keep) {
        A* const row = scores[i];
#pragma omp simd
        for (int64_t j = 0; j < size; ++j) row[j] = keep[j] ? row[j] : kMasked<A>;
      });
    } else if (args.mask.data) {
      const auto add = [&](int64_t i, const auto* bias) {
        for_each_vec<T>(size, [&](int64_t j, int64_t n) {
          store(scores[i] + j, load(scores[i] + j) + load(bias + j, n));
        });
      };
      if (args.mask_dtype == args.dtype) {
        each_mask_row<T>(first, count, start, size, add);
      } else {
        each_mask_row<A>(first, count, start, size, add);
      }
    }
    const bool on_diagonal = args.is_causal && shown(first, start) < size;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t seen =
          on_diagonal ? std::clamp<int64_t>(shown(first + i, start), 0, size) : size;
      for (int64_t j = seen / kLanes<T> * kLanes<T>; j < size; j += kLanes<T>) {
        store(scores[i] + j, first_lanes(load(scores[i] + j), seen - j, kMasked<A>));
      }
    }
    if (!args.window || shown(first + count - 1, start) <= args.window) return;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t passed = std::min(shown(first + i, start) - args.window, size);
      for (int64_t j = 0; j < passed; j += kLanes<T>) {
        store(scores[i] + j, splat<T>(kMasked<A>), std::min<int64_t>(passed - j, kLanes<T>));
      }
    }
  }

 private:
  template <class E, class Body>
  PYPTO_INLINE void each_mask_row(int64_t first, int64_t count, int64_t start, int64_t size,
                                  Body body) const {
    const int64_t step = args.mask_key_step;
    each_row<E>(args.mask, first, count, [&](int64_t i, const E* mask) {
      E gathered[kKeyBlock];
      body(i, step == 1 ? mask + start : gather(gathered, mask + start * step, size, step));
    });
  }

  template <class E>
  __attribute__((cold)) static const E* gather(E* to, const E* from, int64_t size, int64_t step) {
    for (int64_t j = 0; j < size; ++j) to[j] = from[j * step];
    return to;
  }
};

// The largest of `so_far` and the masked scores. It ignores NaN, which `exponentiate` propagates.
template <class A>
PYPTO_INLINE A largest_score(const A* scores, int64_t size, A so_far) {
  Vec<A> top = splat<A>(so_far);
  for (int64_t j = 0; j < size; j += kLanes<A>) top = max(load(scores + j), top);
  return reduce_max(top);
}

// Replaces masked scores by exp(score - top), and returns their sum. A fully masked row becomes
// zeros.
template <class A>
PYPTO_SHARED Vec<A> exponentiate(A* scores, int64_t size, A top) {
  const A shift = top == kMasked<A> ? 0 : top;
  Vec<A> total{};
  for (int64_t j = 0; j < size; j += kLanes<A>) {
    const Vec<A> weight = exp(load(scores + j) - shift);
    store(scores + j, weight);
    total += weight;
  }
  return total;
}

template <class A>
PYPTO_INLINE A reciprocal_or_zero(A total) {
  return total == 0 ? 0 : 1 / total;
}

}  // namespace
}  // namespace pypto_ops::cpu
