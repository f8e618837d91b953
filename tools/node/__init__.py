"""What is behind run.sh: the launch, the benchmark's parts, the GPU checks and the loop demo."""
