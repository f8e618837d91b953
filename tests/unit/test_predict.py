"""./run.sh predict takes its schedule from the run's own plan."""

import predict
import pytest
from forks import write_fork
from support import ROOT

import train_gpt as tg


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", [140, 140, 158, 157, 253, 126, 79]), ("--preset record92", [160, 160, 181, 180, 284, 142, 87])],
)
def test_each_part_stands_for_the_steps_of_its_kind(flags, expected):
    assert predict.schedule_of(ROOT / "train_gpt.py", flags.split()) == expected


def test_a_forks_schedule_and_a_budget_count(tmp_path):
    fork = write_fork(tmp_path, [("steps: int = setting(1053,", "steps: int = setting(500,")])
    assert sum(predict.schedule_of(fork, [])) == 500
    assert sum(predict.schedule_of(fork, ["--train-tokens", "2e9"])) == pytest.approx(7200, rel=0.03)


@pytest.mark.parametrize(("flags", "words"), [("--data x", "its own data"), ("--heads 3", "even"), ("--x", "--x")])
def test_a_bad_flag_is_refused_before_anything_is_installed(flags, words, monkeypatch):
    monkeypatch.delattr(predict, "install")
    with pytest.raises(tg.UsageError, match=words):
        predict.run(flags.split())


@pytest.mark.parametrize("unpriced", [[], ["FlexAttention"]])
def test_a_time_that_lacks_a_kernel_is_not_given_as_the_whole(unpriced, capsys):
    stage = dict(step_ms=1.0, exposed_wire_ms=0.0, bound="device", classes={}, by_kernel={})
    memory = dict(peak_allocated_mib=1, peak_reserved_mib=2)
    report = dict(ranks=8, seconds=3.0, schedule=[5], stages=[stage], lost=[], warnings=[], unpriced=unpriced, **memory)
    predict.show(report, top=1)
    first_line = capsys.readouterr().out.splitlines()[0]
    assert (first_line == "Predicted on 8 x H100: 3.0 s for 5 steps") == (not unpriced)
    assert all(name in first_line for name in unpriced)
