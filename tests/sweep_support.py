"""What the tests of sweeps share: a scratch folder, with a stand-in for the trainer."""

import os

from support import ENV

from tools import sweep

QUICK = ["--out", "s", "--seeds", "1", "--script", "stand_in.py"]


def enter_scratch(folder, monkeypatch, stand_in):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(os, "environ", dict(ENV))
    monkeypatch.setattr(sweep, "plot", lambda *_: None)  # drawing takes longer than the rest
    (folder / "stand_in.py").write_text(stand_in)
