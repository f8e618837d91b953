"""Makes a run of train_gpt.py faster and safer. It stands above that script, and builds on whichever is `train_gpt`.

    kernels/  Triton and FP8 kernels, each with its backward pass
    speed/    which of them a run uses, for a fork too; and CUDA graphs
    run/      checks, fitting to memory, metrics, signals, checkpoints and resuming

Each folder imports only the script, the two modules beside this one, and the folders above it in this list.
"""

from train_gpt import INTERFACE

if INTERFACE != 1:
    raise ImportError(f"the script has INTERFACE = {INTERFACE}, and this package is for 1", name="train_gpt")
