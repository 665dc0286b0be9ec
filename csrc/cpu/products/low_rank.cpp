#include "cpu/products/low_rank.h"

#include "cpu/products/packing.h"

namespace pypto_ops::cpu {

template <>
void transpose_and_widen<kIsa>(Extent extent, Rows from, Rows to) {
  with_float(from.dtype, [&]<class T>(T) {
    pack_transposed(typed<Acc<T>>(to), typed<const T>(from), extent.rows, extent.width);
  });
}

}  // namespace pypto_ops::cpu
