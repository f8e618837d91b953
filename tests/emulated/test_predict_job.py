"""./run.sh predict, on a model that needs no compiling."""

from forks import DOCUMENTED, write_fork
from support import run


def test_a_fork_is_priced_and_told_what_it_has_lost(tmp_path):
    fork = write_fork(tmp_path, DOCUMENTED["A z-loss"])
    flags = "--preset record88 --depth 2 --heads 2 --bigram-rows 4096 --step-tokens 16384 --no-compile --steps 100"
    printed = run("tests/predictor/predict.py", "--script", fork, *flags.split(), "--val-tokens", 4096).stdout
    seconds = float(printed.partition("8 x H100: ")[2].partition(" s for 100 steps\n")[0])
    assert 0.1 < seconds < 10 and "MiB reserved" in printed and "no GPU ran it" in printed
    assert "lost:\n  not using the fused training loss (lm_loss has changed)\n" in printed
