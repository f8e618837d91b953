"""Stream text from a checkpoint."""

import codecs
import importlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.sample").main())

import train_gpt as tg

from .cli import note
from .trained import Trained, checkpoint_parser


def generate(trained: Trained, prompt: Sequence[int], temperature: float, top_k: int, seed: int) -> Iterator[int]:
    """Endless tokens. Each runs the whole text through the model again, which keeps it exactly the trainer's."""
    tokens, generator = list(prompt), torch.Generator().manual_seed(seed)
    real = min(trained.config.vocab_size, tg.GPT2_VOCAB) if trained.config.gpt2_vocab else trained.config.vocab_size
    while True:
        logits, ids = trained.next_logits(tokens)[:real].double().topk(min(top_k or real, real))
        choice = (
            torch.multinomial(((logits - logits[0]) / temperature).exp(), 1, generator=generator) if temperature else 0
        )
        tokens.append(int(ids[choice]))
        yield tokens[-1]


def run(argv: Sequence[str]) -> None:
    parser = checkpoint_parser(__doc__)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="how the text begins")
    parser.add_argument("--tokens", type=int, default=200, metavar="N", help="the most tokens to add (200)")
    parser.add_argument("--temperature", type=float, default=0.8, metavar="X", help="0 takes the likeliest token (0.8)")
    parser.add_argument("--top-k", type=int, default=50, metavar="N", help="choose among this many; 0: all (50)")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    args = parser.parse_args(argv)
    for name in ("tokens", "temperature", "top_k", "seed"):
        value = getattr(args, name)
        tg.require(0 <= value < 2**63 and math.isfinite(value), f"{tg.flag(name)} {value}: must be at least 0")
    trained = Trained(args)
    tokenizer, start = trained.tokenizer(), trained.config.start_token
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span several tokens
    prompt = tokenizer.encode_ordinary(args.prompt)
    print(tokenizer.decode(prompt), end="", flush=True)
    tokens = generate(trained, [start, *prompt], args.temperature, args.top_k, args.seed)
    for token in itertools.takewhile(start.__ne__, itertools.islice(tokens, args.tokens)):
        print(decoder.decode(tokenizer.decode_single_token_bytes(token)), end="", flush=True)
    print(decoder.decode(b"", final=True))
    if trained.loop_until is not None:
        note(f"passes_used:{trained.mean_passes_used():.2f}")


def main() -> int:
    return tg.guarded(run)


if __name__ == "__main__":
    sys.exit(main())
