#pragma once

#include "ops/decoding/blocks.h"

namespace pypto_ops::output_block {

class Block {
 public:
  // A gate has the shape of x, or no data. `residual` may be `out`.
  Block(blocks::Call& call, blocks::Projection projection, const Table& x, const Table& gate,
        const Table& residual, const Table& out);

  void run(Member& member) const;

  const cpu::Product& product() const { return product_; }

 private:
  const blocks::Projection projection_;
  const Table x_, gate_, gated_;
  const cpu::Product product_;
};

}  // namespace pypto_ops::output_block
