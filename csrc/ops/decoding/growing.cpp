// Lengthens the keys and values of transformers' dynamic cache in place. growing.py has the rules.
#include <ATen/core/List.h>

#include <mutex>
#include <unordered_map>

#include "ops/shared/common.h"

namespace pypto_ops::growing {

// A buffer that growing.py has made. No copy or pickle of it is among these.
struct Buffer {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // So that no other takes its address.
  size_t uses;                                        // Of the storage, while one tensor has it.
  int64_t first, end;                                 // The rows that are not zero.
};

std::mutex lock;
auto& buffers = *new std::unordered_map<const c10::StorageImpl*, Buffer>;  // Kept until exit.
size_t next_cleanup = 0;

// `rows` are the first of a new buffer, and the only tensor that uses it.
void adopt(const Tensor& rows) {
  const std::lock_guard guard(lock);
  if (buffers.size() >= next_cleanup) {
    std::erase_if(buffers, [](const auto& each) { return each.second.storage.expired(); });
    next_cleanup = 2 * buffers.size() + 64;
  }
  const c10::Storage& storage = rows.storage();
  buffers.insert_or_assign(
      storage.unsafeGetStorageImpl(),
      Buffer{storage.getWeakStorageImpl(), storage.use_count(), 0, rows.size(2)});
}

OptionalTensor lengthened(const Tensor& past, int64_t count) {
  const c10::Storage& storage = past.storage();
  const auto found = buffers.find(storage.unsafeGetStorageImpl());
  // Memory that is fixed in size has other owners, such as another process or NumPy.
  if (found == buffers.end() || storage.use_count() != found->second.uses || !storage.resizable() ||
      past.dim() != 4 || past.numel() == 0 ||
      (past.is_inference() && !c10::InferenceMode::is_enabled())) {
    return std::nullopt;
  }
  const int64_t batch = past.size(0), heads = past.size(1), size = past.size(3);
  const int64_t capacity = storage.nbytes() / (batch * heads * size * past.element_size());
  const std::array<int64_t, 4> strides{heads * capacity * size, capacity * size, size, 1};
  const int64_t first = past.storage_offset() / size, end = first + past.size(2) + count;
  if (past.strides() != at::IntArrayRef(strides) || past.storage_offset() % size ||
      end > capacity) {
    return std::nullopt;
  }
  const auto rows = [&](int64_t from, int64_t to) {
    return past.as_strided({batch, heads, to - from, size}, strides, from * size);
  };
  // Stock code would now drop the rows that were cropped, or have left a window.
  Buffer& buffer = found->second;
  if (buffer.first < first) rows(buffer.first, first).zero_();
  if (end < buffer.end) rows(end, buffer.end).zero_();
  buffer.first = first, buffer.end = end;
  return rows(first, end);
}

// Each of `pasts` with `count` more rows, or None where that needs a new buffer.
c10::List<OptionalTensor> lengthen(at::TensorList pasts, int64_t count) {
  const std::lock_guard guard(lock);
  c10::List<OptionalTensor> results;
  results.reserve(pasts.size());
  for (const Tensor& past : pasts) results.push_back(lengthened(past, count));
  return results;
}

TORCH_LIBRARY_FRAGMENT(_pypto_ops, m) {
  m.def("adopt_buffer", adopt);
  m.def("lengthen", lengthen);
}

}  // namespace pypto_ops::growing
