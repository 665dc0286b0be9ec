// The documents that `offsets` packs into a batch. The checks are worded as in
// ops/shared/offsets.py.
#pragma once

#include "ops/shared/common.h"

namespace pypto_ops {

// Tokens `begin` to `end` of one row of the batch. It may be empty.
struct Document {
  int64_t batch, begin, end;

  int64_t tokens() const { return end - begin; }
};

// All the documents, row by row. Without offsets each row is one.
class Documents {
 public:
  Documents(const OptionalTensor& offsets, int64_t batch, int64_t tokens) : batch_(batch) {
    if (!offsets) {
      bounds_ = {0, tokens};
      return;
    }
    check_layout(*offsets, batch);
    per_row_ = offsets->size(-1) - 1;
    const Tensor values = offsets->to(at::kLong).contiguous();
    const int64_t* first = values.const_data_ptr<int64_t>();
    bounds_.assign(first, first + values.numel());
    row_step_ = values.numel() > per_row_ + 1 ? per_row_ + 1 : 0;
    for (int64_t i = 0; i < values.numel(); i += per_row_ + 1) check_row(first + i, tokens);
  }

  int64_t per_row() const { return per_row_; }
  int64_t size() const { return batch_ * per_row_; }
  int64_t row_step() const { return row_step_; }

  // The `per_row() + 1` offsets of one row.
  const int64_t* row(int64_t batch) const { return bounds_.data() + batch * row_step_; }

  Document operator[](int64_t index) const {
    const int64_t* bounds = row(index / per_row_) + index % per_row_;
    return {.batch = index / per_row_, .begin = bounds[0], .end = bounds[1]};
  }

 private:
  static void check_layout(const Tensor& offsets, int64_t batch) {
    check_index_dtype(offsets, "offsets");
    TORCH_CHECK((offsets.dim() == 1 || offsets.dim() == 2) && offsets.size(-1) >= 2,
                "offsets must have shape [documents + 1] or [batch, documents + 1], with at least "
                "one document, got ",
                offsets.sizes());
    check_broadcasts_to(offsets, "offsets", {batch, offsets.size(-1)});
  }

  void check_row(const int64_t* bounds, int64_t tokens) const {
    TORCH_CHECK(bounds[0] == 0, "offsets must start at 0, got ", bounds[0]);
    for (int64_t i = 0; i < per_row_; ++i) {
      TORCH_CHECK(bounds[i] <= bounds[i + 1], "offsets must not decrease, got ", bounds[i + 1],
                  " after ", bounds[i]);
    }
    TORCH_CHECK(bounds[per_row_] == tokens, "offsets must end at the number of tokens, ", tokens,
                ", got ", bounds[per_row_]);
  }

  int64_t batch_, per_row_ = 1, row_step_ = 0;
  c10::SmallVector<int64_t, 2> bounds_;
};

}  // namespace pypto_ops
