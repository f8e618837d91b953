"""The installed commands. Each stops in one line if train_gpt.py has been edited so that it cannot build on it."""

from functools import partial

from .common.scripts import start

bench = partial(start, "looped_nanogpt_tools.bench")
evaluate = partial(start, "looped_nanogpt_tools.evaluate")
export = partial(start, "looped_nanogpt_tools.export")
sample = partial(start, "looped_nanogpt_tools.sample")
score_sweep = partial(start, "looped_nanogpt_tools.score_sweep")
upgrade = partial(start, "looped_nanogpt_tools.upgrade")

download = partial(start, "looped_nanogpt_data.cached_fineweb10B", takes_script=False)
loop_demo = partial(start, "looped_nanogpt_tools.node.loop_demo", takes_script=False)
prepare = partial(start, "looped_nanogpt_data.prepare", takes_script=False)
sweep = partial(start, "looped_nanogpt_tools.sweep", takes_script=False)  # its --script is only for the runs
tasks = partial(start, "looped_nanogpt_data.tasks", takes_script=False)
