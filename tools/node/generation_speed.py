"""Time an export's `generate` for one prompt and for a batch: python tools/node/generation_speed.py exported"""

import argparse
import statistics
import time
from typing import Any

_PROMPT = "The court held that the words of the statute were plain, and that"
_BATCH = 8
_REPEATS = 5


def seconds_to_generate(model: Any, inputs: Any, tokens: int) -> float:
    start = time.perf_counter()
    model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False).cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", help="as tools/export.py wrote it; its code is run")
    parser.add_argument("--tokens", type=int, default=50, metavar="N", help="new ones for each prompt (50)")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.folder, trust_remote_code=True)
    model: Any = AutoModelForCausalLM.from_pretrained(args.folder, trust_remote_code=True)
    model.to(args.device)
    words = _PROMPT.split()
    prompts = [" ".join(words[i:]) for i in range(_BATCH)]  # of different lengths
    batches = [tokenizer(prompts[:size], padding=True, return_tensors="pt").to(args.device) for size in (1, _BATCH)]

    # The two take turns, so that drift hits both alike. The first round is a warm-up.
    rounds = [[seconds_to_generate(model, inputs, args.tokens) for inputs in batches] for _ in range(1 + _REPEATS)]
    one, many = map(statistics.median, zip(*rounds[1:], strict=True))
    print(
        f"{args.tokens} tokens: {one:.2f} s for one prompt, {many:.2f} s for {_BATCH}; {many / one:.2f} times as long"
    )


if __name__ == "__main__":
    main()
