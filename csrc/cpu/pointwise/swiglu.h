#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

// Each operand is one row of `size` elements. An infinite limit means no clamp.

template <Isa>
void swiglu(int64_t size, double limit, Rows gate, Rows up, Rows out);

template <Isa>
void swiglu_backward(int64_t size, double limit, Rows grad, Rows gate, Rows up, Rows grad_gate,
                     Rows grad_up);

// gpt-oss's form: gate * sigmoid(alpha * gate) * (up + 1), after the same clamps.
template <Isa>
void swiglu_oai(int64_t size, double limit, double alpha, Rows gate, Rows up, Rows out);

template <Isa>
void swiglu_oai_backward(int64_t size, double limit, double alpha, Rows grad, Rows gate, Rows up,
                         Rows grad_gate, Rows grad_up);

template <Isa>
void geglu(int64_t size, bool tanh, Rows gate, Rows up, Rows out);

template <Isa>
void geglu_backward(int64_t size, bool tanh, Rows grad, Rows gate, Rows up, Rows grad_gate,
                    Rows grad_up);

// sigmoid(gate) * x, with the sigmoid rounded to the gate's dtype.
template <Isa>
void sigmoid_gate(int64_t size, Rows gate, Rows x, Rows out);

}  // namespace pypto_ops::cpu
