"""The formulas that the backend recognises, by the name of the op that replaces each."""

from pypto_ops.compile.patterns import Rule
from pypto_ops.compile.rules import matmul, norm, pointwise, rope, sinkhorn

# In the order in which they run: `add_rms_norm` extends what `rms_norm` made, and `axpy` goes
# last because it matches pieces of larger formulas.
RULES: dict[str, Rule] = {
    "sinkhorn": sinkhorn.sinkhorn,
    "rms_norm": norm.rms_norm,
    "add_rms_norm": norm.add_rms_norm,
    "rope": rope.rope,
    "swiglu": pointwise.swiglu,
    "linear": matmul.linear,
    "attention": matmul.attention,
    "masked_fill_gt": pointwise.masked_fill_gt,
    "masked_fill": pointwise.masked_fill,
    "axpy": pointwise.axpy,
}
