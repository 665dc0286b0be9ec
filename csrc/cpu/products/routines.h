// What the sources of the product layer call in one another.
#pragma once

#include "cpu/products/products.h"

namespace pypto_ops::cpu {

// run_product, in one kind of arithmetic.

template <Isa>
void product_of_floats(const Product& product, Range rows, Range features);

template <Isa>
void product_of_doubles(const Product& product, Range rows, Range features);

// Needs Extension::bf16_dots.
void product_of_bf16(const Product& product, Range rows, Range features);

// Needs Extension::byte_lookups too. For bf16 x, where `suits_few_rows_fp8`.
void product_of_fp8_by_lookup(const Product& product, Range rows, Range features);

// For `quantize_x`. With Dots, it needs Extension::int8_dots.
template <Isa, bool Dots>
void product_of_integers(const Product& product, Range rows, Range features);

// Takes the sums of one part of a product through its epilogue, to `out`.
template <Isa>
void finish_product(const Product& product, Rows sums, Range rows, Range features);

}  // namespace pypto_ops::cpu
