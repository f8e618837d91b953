"""Stream text from a checkpoint."""

import gc
import importlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.sample"))

import train_gpt as tg

from .common import scripts
from .common.cli import note
from .inference.edits import edited_kernel, require_stock_pointer
from .inference.inputs import Inputs, Runs
from .inference.kv_cache import Decoder, cache_problem
from .inference.text import stream_text
from .inference.trained import Trained, checkpoint_parser

_MOST_TOKENS = 1_000_000


def _checked_decoder(trained: Trained) -> Decoder | None:
    """The KV cache, if it stands for no edited definition, and agrees with the model's plain forward pass."""

    def with_two_passes(runs: Runs) -> Inputs:
        batch, plan, tables = trained.inputs(runs)
        return batch, plan._replace(loop_passes=2), tables

    tried = trained.inputs if trained.loop_until is None else with_two_passes
    problem = edited_kernel() or cache_problem(Decoder(trained.model, tried))
    if problem:
        note(f"not using the KV cache ({problem}), so each token takes a pass over the whole text")
        return None
    return Decoder(trained.model, trained.inputs, trained.loop_until)


def _growing_logits(trained: Trained, tokens: list[int]) -> Iterator[torch.Tensor]:
    """The logits of the token after these, (V,). The caller appends one token each time."""
    yield trained.next_logits(tokens)  # the first token need not wait for the cache's check
    decoder = _checked_decoder(trained)
    while decoder is None:
        yield trained.next_logits(tokens)

    past = None
    while True:
        with torch.inference_mode():  # less overhead for each small operation than no_grad
            past = decoder.advance([tokens], past)
            logits = decoder.logits([tokens], past)[0].cpu()
        if trained.loop_until is not None:
            trained.passes_used.append(torch.tensor([past.passes_used]))
        yield logits


def generate(trained: Trained, prompt: Sequence[int], temperature: float, top_k: int, seed: int) -> Iterator[int]:
    """Endless tokens."""
    tokens = list(prompt)
    generator = torch.Generator().manual_seed(seed)
    real = trained.real_vocab()
    for logits in _growing_logits(trained, tokens):
        top, ids = logits[:real].topk(min(top_k or real, real))
        choice = 0
        if temperature:
            odds = ((top.double() - top[0].double()) / temperature).exp()
            choice = int(torch.multinomial(odds, 1, generator=generator))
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
    tg.require(args.tokens <= _MOST_TOKENS, f"--tokens {args.tokens}: the limit is {_MOST_TOKENS}")
    trained = Trained(args)
    require_stock_pointer(trained.config)
    tokenizer, start = trained.tokenizer(), trained.config.start_token
    prompt = tokenizer.encode_ordinary(args.prompt)
    print(tokenizer.decode(prompt), end="", flush=True)
    tokens = generate(trained, [start, *prompt], args.temperature, args.top_k, args.seed)
    document = itertools.takewhile(start.__ne__, itertools.islice(tokens, args.tokens))
    for piece in stream_text(tokenizer, prompt, document):
        print(piece, end="", flush=True)
    print()
    if trained.loop_until is not None:
        note(f"passes_used:{trained.mean_passes_used():.2f}")


def main() -> int:
    gc.freeze()  # torch's own objects live to the end, and each full collection would walk through them all
    return scripts.guarded(__spec__.name, run)


if __name__ == "__main__":
    sys.exit(main())
