"""The list of rules, and the selection from it that a user's options make.

To add an op, add a `Rule` to the list. It says which modules the op concerns and what may prevent
it. Then give it one of these:

- a `Formula` in `formulas/table.py`, for maths inside any method, such as `swiglu`;
- `edit` or `swap`, to change a method's code, as `growing.py` does;
- `replace`, for a whole forward, as `routers.py` does;
- `wrap`, for code around a method, as `sampling.py` does.

The compile backend finds the same formulas once `compile/finders/` names the op. For both,
`policy.py` decides where the op is a default on an NPU; an op without modelled cases is off there.
Add a spelling and a near miss to `tests/test_formula_corpus.py`, and then run `python
scripts/sweep_models.py --publish`.
"""

import functools

from pypto_ops.formulas import custom
from pypto_ops.formulas.table import FORMULAS
from pypto_ops.patching import formula_rules, leaf_calls
from pypto_ops.patching.quantized import compressed, fp8, torchao
from pypto_ops.patching.rule import Choice, Options, Rule
from pypto_ops.patching.training import lora, trl_head
from pypto_ops.patching.transformers.attention import attention, latent, sparse
from pypto_ops.patching.transformers.decoding import blocks, growing, sampling
from pypto_ops.patching.transformers.experts import experts, routers
from pypto_ops.patching.transformers.hyper_connections import gated_residual, hyper_connections
from pypto_ops.patching.transformers.indexers import index_flow, indexer
from pypto_ops.patching.transformers.linear_attention import delta_rule
from pypto_ops.patching.transformers.loss import loss_proof
from pypto_ops.patching.transformers.masks import lazy_masks
from pypto_ops.patching.transformers.packing import packing

# In the order in which `tune` tries them: a fused form comes after its parts.
_BY_NAME: list[Rule] = [
    formula_rules.Linear(),
    attention.Attention(),
    sparse.Sparse(),
    index_flow.TopKeys(),
    latent.Latent(),
    delta_rule.DeltaRule(),
    delta_rule.Convolution(),
    formula_rules.RmsNorm(),
    formula_rules.GatedRmsNorm(),
    formula_rules.Rope(),
    formula_rules.SwiGlu(),
    formula_rules.Plain("geglu"),
    formula_rules.AddRmsNorm(),
    formula_rules.QkNormRope(),
    hyper_connections.MhcPre(),
    formula_rules.MhcPost(),
    formula_rules.Plain("mix_streams"),
    formula_rules.Plain("inject_streams"),
    gated_residual.GatedResidual(),
    torchao.Layers(),
    fp8.Layers(),
    compressed.Layers(),
    compressed.Model(),
    experts.Experts(),
    routers.Routers(),
    sampling.Sampling(),
    growing.GrowingCache(),
    blocks.Blocks(),
    lora.Lora(),
    trl_head.TrlHead(),
]
OPS = list(dict.fromkeys(rule.op for rule in _BY_NAME))
RULES = [*_BY_NAME, indexer.Indexer(), loss_proof.FusedLoss(), packing.Packing()]
RULES += [leaf_calls.Calls(), lazy_masks.MasksOfGenerate()]


def choose(options: Options) -> Choice:
    """Return the selected rules and formulas.

    A user's op comes first, since its reference may contain one of our formulas. An unknown name,
    as in a pickle from a later release, is ignored.
    """
    own = tuple(filter(None, (custom.op_of(name) for name in options.ops if "::" in name)))
    return _choice(options, own)


@functools.lru_cache(maxsize=64)
def _choice(options: Options, own: tuple[custom.Op, ...]) -> Choice:
    rules = [rule for rule in RULES if rule.is_chosen(options)]
    rules += [formula_rules.Plain(op.overload.name()) for op in own]
    formulas = [formula for op in own for formula in custom.formulas_of(op)]
    return Choice(options, rules, formulas + [f for f in FORMULAS if f.op in options.ops])
