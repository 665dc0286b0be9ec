// What mhc_pre and mhc_post share.
#pragma once

#include "cpu/hyper_connections/mhc.h"
#include "ops/shared/flushing.h"

namespace pypto_ops::mhc {

using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// Checked, contiguous streams.
struct Streams {
  explicit Streams(const Tensor& streams) : dtype(streams.scalar_type()) {
    const cpu::DType loop_dtype = float_dtype(streams, "streams");
    TORCH_CHECK(streams.dim() >= 2 && streams.size(-2) >= 1 &&
                    streams.size(-2) <= cpu::kMhcMostStreams && streams.size(-1) >= 1,
                "streams must have shape [..., n, hidden] with 1 <= n <= ", cpu::kMhcMostStreams,
                " and hidden >= 1, got ", streams.sizes());
    n = streams.size(-2);
    hidden = streams.size(-1);
    tokens = streams.numel() / (n * hidden);
    tensor = streams.contiguous();
    args = {tensor.const_data_ptr(), tokens, n, hidden, loop_dtype};
  }

  // The shape of a tensor that has `each` for every token.
  at::DimVector per_token(at::IntArrayRef each) const {
    at::DimVector shape(tensor.sizes().begin(), tensor.sizes().end() - 2);
    shape.append(each.begin(), each.end());
    return shape;
  }

  // Calls body(cpu::Range) on runs of tokens, in parallel.
  template <class Body>
  void for_tokens(Body body) const {
    parallel_for(0, tokens, grain(n * hidden),
                 [&](int64_t begin, int64_t end) { body(cpu::Range{begin, end}); });
  }

  const at::ScalarType dtype, wide = dtype == at::kDouble ? at::kDouble : at::kFloat;
  int64_t tokens, n, hidden;
  Tensor tensor;
  cpu::MhcStreams args;
};

inline Tensor converted(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

// Checks an argument that may have any floating dtype, and returns it contiguous, as `dtype`.
inline Tensor operand(const Tensor& tensor, const char* name, at::IntArrayRef shape,
                      at::ScalarType dtype) {
  float_dtype(tensor, name);
  check_shape(tensor, name, shape);
  return converted(tensor, dtype).contiguous();
}

// Checks the gradient of a result, and returns it contiguous.
inline Tensor gradient(const Tensor& tensor, const char* name, at::IntArrayRef shape,
                       at::ScalarType dtype) {
  check_dtype(tensor, name, dtype);
  return operand(tensor, name, shape, dtype);
}

}  // namespace pypto_ops::mhc
