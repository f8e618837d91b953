#!/usr/bin/env bash
# ./run.sh [flags]             set up, get data and train; ./run.sh --help lists the flags
# ./run.sh test [pytest args]  lint, check types and test: about 10 minutes
# ./run.sh test quick          lint, and the unit tests
# ./run.sh test all            with the slow tests too: kills, fuzzing, the wheel, lm-eval, compiled forks
# ./run.sh test cuda           the CUDA path, on an emulated H100; installs 10 GB once
# ./run.sh loop-demo           see the loop solve what an unlooped model cannot
# ./run.sh predict [flags]     predict the time on H100s, with no GPU; installs 5 GB once
# ./run.sh gpu-check [PART]    check and time the CUDA path on one GPU
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

has() { # PYTHON MODULE...: are these installed, and are torch and tiktoken new enough?
  "$1" - "${@:2}" 2>/dev/null <<'PY'
import importlib.metadata, importlib.util, sys
version = lambda name: tuple(map(int, importlib.metadata.version(name).split(".")[:2]))
recent = version("torch") >= (2, 11) and version("tiktoken") >= (0, 12)
sys.exit(not (recent and all(map(importlib.util.find_spec, sys.argv[1:]))))
PY
}

set_up() { # EXTRAS MODULE...: sets $python to the current one if it has the modules, and else to that of .venv
  local extras=$1 modules=(numpy tiktoken huggingface_hub tqdm "${@:2}")
  python=$(command -v python3)
  has "$python" "${modules[@]}" && return
  python=$root/.venv/bin/python
  has "$python" "${modules[@]}" && return
  echo "Installing into $root/.venv" >&2
  [ -x "$root/.venv/bin/pip" ] || python3 -m venv "$root/.venv"
  "$python" -m pip install -r "$root/requirements.txt" >&2
  [ -z "$extras" ] || "$python" -m pip install -e "$root[$extras]" >&2
}

case "${1:-}" in
  test)
    set_up tools,dev scipy matplotlib pyarrow xopen transformers lm_eval accelerate trl peft tensorboard wandb \
      pytest xdist ruff mypy
    cd "$root"
    pytest=("$python" -m pytest -q -n 2 --dist worksteal)
    [ "${2:-}" != cuda ] || exec "${pytest[@]}" tests/emulated "${@:3}"
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    [ "${2:-}" != quick ] || exec "${pytest[@]}" -m "not slow" tests/unit "${@:3}"
    "$python" -m mypy
    [ "${2:-}" != all ] || exec "${pytest[@]}" "${@:3}"
    exec "${pytest[@]}" -m "not slow" "${@:2}"
    ;;
  loop-demo)
    set_up plots matplotlib
    exec "$python" "$root/tools/node/loop_demo.py" "${@:2}"
    ;;
  predict)
    set_up ""
    exec "$python" "$root/tests/predictor/predict.py" "${@:2}"
    ;;
  gpu-check)
    set_up ""
    exec "$python" "$root/tools/node/gpu_check.py" "${@:2}"
    ;;
  *)
    set_up ""
    exec "$python" "$root/tools/node/launch.py" "$@"
    ;;
esac
