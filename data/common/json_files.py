"""The small JSON files that describe a folder."""

import json
from pathlib import Path
from typing import Any

from train_gpt import require


def read_bounded(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        content = file.read(limit + 1)
    require(len(content) <= limit, f"{path} is larger than the limit of {limit:,} bytes")
    return content


def json_object(content: str | bytes) -> dict[str, Any]:
    """Empty if the content is anything else, or is nested too deeply to parse."""
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
