"""Fetch FineWeb10B, tokenized for GPT-2: the validation shard and the first N training shards of 100M tokens."""

import importlib
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.utils import disable_progress_bars
from tqdm import tqdm

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("data.cached_fineweb10B").main())

from train_gpt import Parser, UsageError, guarded, open_shard, require

REPOSITORY, TRAINING_SHARDS, ATTEMPTS = "kjj0/fineweb10B-gpt2", 103, 4


def fetch(path: Path) -> None:
    """The hub client checks little, and gives up on a server error; so both are done here."""
    if path.exists():
        try:
            open_shard(path)
            return
        except UsageError:
            tqdm.write(f"{path} is damaged; fetching it again", sys.stderr)
    for attempt in range(ATTEMPTS):
        time.sleep(0.5 * (2**attempt - 1))
        path.unlink(missing_ok=True)
        try:
            hf_hub_download(REPOSITORY, path.name, repo_type="dataset", local_dir=path.parent)
            open_shard(path)
            return
        except Exception as error:  # the client's errors share no base class
            failure = error
    path.unlink(missing_ok=True)
    raise UsageError(f"cannot fetch {path.name} from {REPOSITORY} in {ATTEMPTS} attempts: {failure}")


def run(argv: Sequence[str]) -> None:
    parser = Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("count", nargs="?", type=int, default=9, metavar="N", help="training shards (9)")
    parser.add_argument("--out", type=Path, default=Path("data/fineweb10B"), metavar="DIR", help="(data/fineweb10B)")
    args = parser.parse_args(argv)
    require(1 <= args.count <= TRAINING_SHARDS, f"N is {args.count}: must be from 1 to {TRAINING_SHARDS}")
    names = ["fineweb_val_000000.bin", *(f"fineweb_train_{i:06d}.bin" for i in range(1, args.count + 1))]
    disable_progress_bars()  # eight at once would only flicker
    pool = ThreadPoolExecutor(8)
    try:
        fetches = [pool.submit(fetch, args.out / name) for name in names]
        for done in tqdm(as_completed(fetches), total=len(names), unit=" shards", leave=False):
            done.result()
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{args.out}: {len(names)} shards are ready")


def main() -> int:
    return guarded(run)


if __name__ == "__main__":
    sys.exit(main())
