"""Generate text on the simulated NPU, running the kernel code that PyPTO generates for a real one.

python examples/simulate.py [MODEL] [--prompt TEXT] [--tokens N] [--dtype bfloat16]
"""

import argparse
import collections

import torch
import transformers

import pypto_ops


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a chat model on the Hugging Face Hub, or a folder (default: %(default)s)",
    )
    parser.add_argument("--prompt", default="Why is the sky blue?", help="default: %(default)s")
    parser.add_argument(
        "--tokens", type=int, default=8, help="the most tokens to generate (default: %(default)s)"
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="default: %(default)s",
    )
    return parser.parse_args()


def answer(
    model: transformers.PreTrainedModel, inputs: transformers.BatchEncoding, limit: int
) -> list[int]:
    output = model.generate(**inputs.to(model.device), max_new_tokens=limit, do_sample=False)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def main() -> None:
    arguments = parse_arguments()
    pypto_ops.sim.enable(engine="code")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    dtype = getattr(torch, arguments.dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    chat = [{"role": "user", "content": arguments.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    stock = answer(model, inputs, arguments.tokens)
    print(f"Stock model on the CPU:   {tokenizer.decode(stock)!r}")
    pypto_ops.patch(model.to("npu"), ops="all")
    with pypto_ops.record() as calls:
        simulated = answer(model, inputs, arguments.tokens)
    print(f"Patched on simulated NPU: {tokenizer.decode(simulated)!r}\n")

    counts = collections.Counter((call.op, call.fallback) for call in calls)
    for (op, fallback), count in counts.most_common():
        print(f"{count:6} x {op:16} {f'fell back: {fallback}' if fallback else 'PyPTO kernel'}")
    print("\nThe tokens are the same." if simulated == stock else "\nThe tokens differ.")


if __name__ == "__main__":
    main()
