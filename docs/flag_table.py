"""Write the tables of flags in docs/settings.md afresh, from Config. Run it after changing a setting."""

import re
import sys
import typing
from dataclasses import Field
from pathlib import Path
from typing import Any, Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import train_gpt as tg

_PAGE = Path(__file__).with_name("settings.md")
_GENERATED = re.compile(r"(?<=<!-- flags -->\n).*(?=<!-- end of flags -->)", re.DOTALL)


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "none"
    return "unset" if value is None else str(value)


def _row(item: Field[Any], hint: Any) -> list[str]:
    meaning = item.metadata.get("doc", "").replace("*", r"\*")
    if typing.get_origin(hint) is Literal:
        meaning += f" ({', '.join(typing.get_args(hint))})"
    full, *others = (_shown(getattr(tg.preset_config(size, None), item.name)) for size in tg.SIZES)
    return [f"`{tg.flag(item.name)}`", meaning, full, *("" if value == full else value for value in others)]


def _tables() -> str:
    hints = typing.get_type_hints(tg.Config)
    header = ["Flag", "Meaning", *(f"`{size}`" for size in tg.SIZES)]
    lines = ["", "### The recipe", "", "| Flag | Meaning |", "| --- | --- |"]
    lines += [f"| `{tg.flag(name)}` | {meaning} |" for name, (_, meaning) in tg.EDIT_FLAGS.items()]
    for title, items in tg.settings_by_title().items():
        rows = [header, ["---"] * len(header), *(_row(item, hints[item.name]) for item in items)]
        lines += ["", f"### {title.capitalize()}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n\n"


def updated_page() -> str:
    return _GENERATED.sub(lambda _: _tables(), _PAGE.read_text(encoding="utf-8"))


def main() -> int:
    _PAGE.write_text(updated_page(), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
