"""Generate text with a Hugging Face model, stock and patched, and compare answers and speed.

python examples/generate.py [MODEL] [--prompt TEXT] [--tokens N] [--dtype bfloat16]
"""

import argparse
import time

import torch
import transformers

import pypto_ops


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hugging Face Hub, or a folder (default: %(default)s)",
    )
    parser.add_argument("--prompt", default="Why is the sky blue?", help="default: %(default)s")
    parser.add_argument(
        "--tokens", type=int, default=48, help="the most tokens to generate (default: %(default)s)"
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="default: %(default)s",
    )
    return parser.parse_args()


def encode(
    tokenizer: transformers.PreTrainedTokenizerBase, prompt: str
) -> transformers.BatchEncoding:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt")
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def answer(
    label: str,
    model: transformers.PreTrainedModel,
    tokenizer: transformers.PreTrainedTokenizerBase,
    inputs: transformers.BatchEncoding,
    limit: int,
) -> list[int]:
    # The first call also reads the weights from disk, so it is not timed.
    model.generate(**inputs, max_new_tokens=1, do_sample=False)
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=limit, do_sample=False)
    seconds = time.perf_counter() - start
    tokens: list[int] = output[0, inputs["input_ids"].shape[1] :].tolist()
    print(f"{label}, {len(tokens) / seconds:.1f} tokens/s:")
    print(tokenizer.decode(tokens, skip_special_tokens=True), end="\n\n")
    return tokens


def main() -> None:
    arguments = parse_arguments()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    dtype = getattr(torch, arguments.dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    inputs = encode(tokenizer, arguments.prompt)

    stock = answer("Stock", model, tokenizer, inputs, arguments.tokens)
    print(pypto_ops.patch(model), end="\n\n")
    patched = answer("Patched", model, tokenizer, inputs, arguments.tokens)

    if patched == stock:
        print("The two answers are the same.")
    else:
        print(
            "The answers differ. In bf16 or fp16, rounding can swap two tokens with close logits."
        )


if __name__ == "__main__":
    main()
