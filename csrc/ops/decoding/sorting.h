// What top-p needs of `torch.sort`, in linear time.
#pragma once

#include <bit>
#include <numeric>
#include <span>

#include "ops/shared/common.h"

namespace pypto_ops::sorting {

// As in torch.sort, NaN is the largest.
template <class T>
bool is_below(T a, T b) {
  return a < b || (a == a && b != b);
}

template <class T>
Tensor as_tensor(std::span<const T> values) {
  Tensor copy = empty({std::ssize(values)}, c10::CppTypeToScalarType<T>());
  std::ranges::copy(values, copy.mutable_data_ptr<T>());
  return copy;
}

// A radix sort, unless the values are few. A NaN may go to either end.
template <class T>
void sort(std::vector<T>& values) {
  using Key = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  constexpr int kBits = 8 * sizeof(T), kDigit = 11, kRadix = 1 << kDigit;
  if (values.size() < kRadix / 8) return std::sort(values.begin(), values.end(), is_below<T>);
  std::vector<T> moved(values.size());
  for (int shift = 0; shift < kBits; shift += kDigit) {
    const auto digit = [&](T value) {
      const Key bits = std::bit_cast<Key>(value);
      return (bits ^ (-(bits >> (kBits - 1)) | Key{1} << (kBits - 1))) >> shift & (kRadix - 1);
    };
    std::array<size_t, kRadix> places{};
    for (const T value : values) ++places[digit(value)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), size_t{0});
    for (const T value : values) moved[places[digit(value)]++] = value;
    values.swap(moved);
  }
}

template <class T>
std::vector<int64_t> first_by_torch(std::span<const T> values, int64_t count) {
  const Tensor order = std::get<1>(as_tensor(values).sort());
  return {order.const_data_ptr<int64_t>(), order.const_data_ptr<int64_t>() + count};
}

// Repeats the swaps of GCC's `std::sort`, which torch's Linux builds call, but only in the part
// that holds the boundary. Gives up where that quicksort would turn to heapsort.
template <class T>
std::optional<std::vector<int64_t>> first_by_partitions(std::span<const T> values, int64_t count) {
  struct Item {
    T value;
    uint32_t index;
  };
  constexpr int64_t kInsertionSorted = 16;
  const auto below = [](const Item& a, const Item& b) { return is_below(a.value, b.value); };
  std::vector<Item> items(values.size());
  for (uint32_t i = 0; i < items.size(); ++i) items[i] = {values[i], i};
  Item *first = items.data(), *last = first + items.size(), *const boundary = first + count;
  for (int depth = 2 * (std::bit_width(items.size()) - 1); last - first > kInsertionSorted;) {
    if (depth-- == 0) return std::nullopt;
    Item *const a = first + 1, *const b = first + (last - first) / 2, *const c = last - 1;
    Item* const median = below(*a, *b) ? (below(*b, *c)   ? b
                                          : below(*a, *c) ? c
                                                          : a)
                                       : (below(*a, *c)   ? a
                                          : below(*b, *c) ? c
                                                          : b);
    std::swap(*first, *median);
    const Item pivot = *first;
    Item *low = first, *high = last;
    while (true) {
      while (below(*++low, pivot)) continue;
      while (below(pivot, *--high)) continue;
      if (low >= high) break;
      std::swap(*low, *high);
    }
    (boundary < low ? last : first) = low;
  }
  std::stable_sort(first, last, below);
  std::vector<int64_t> indices(count);
  std::transform(items.data(), boundary, indices.begin(), [](Item item) { return item.index; });
  return indices;
}

// Whether this build of torch orders equal values as `first_by_partitions` does.
template <class T>
bool torch_sorts_by_partitions() {
  static const bool agrees = [] {
    std::vector<T> values(5000);
    for (uint32_t i = 0; i < values.size(); ++i) values[i] = i * i * 2654435761u >> 29;
    return std::ranges::all_of(std::array{700, 2500, 4900}, [&](int64_t count) {
      auto ours = first_by_partitions<T>(values, count).value_or(std::vector<int64_t>{});
      auto torchs = first_by_torch<T>(values, count);
      std::ranges::sort(ours), std::ranges::sort(torchs);
      return ours == torchs;
    });
  }();
  return agrees;
}

// The first `count` indices of `torch.sort(values)`, in any order. That sort is not stable, so
// which of equal values are among them depends on its swaps.
template <class T>
std::vector<int64_t> first_indices(std::span<const T> values, int64_t count) {
  if (values.size() <= UINT32_MAX && torch_sorts_by_partitions<T>()) {
    if (auto indices = first_by_partitions(values, count)) return *std::move(indices);
  }
  return first_by_torch(values, count);
}

}  // namespace pypto_ops::sorting
