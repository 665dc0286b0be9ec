#include "cpu/low_rank.h"

#include "cpu/products/packing.h"

namespace pypto_ops::cpu {

template <>
void transpose_wide<kIsa>(Extent extent, Rows from, double factor, Rows to) {
  with_float(from.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    const View<A> wide = typed<A>(to);
    pack_transposed(wide, typed<const T>(from), extent.rows, extent.width);
    for (int64_t row = 0; row < extent.width; ++row) {
      for (int64_t i = 0; i < extent.rows; i += kLanes<A>) {
        store(wide[row] + i, load(wide[row] + i) * A(factor));
      }
    }
  });
}

}  // namespace pypto_ops::cpu
