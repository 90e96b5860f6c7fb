"""gpudnn's kernels. docs/architecture.md explains how to read them, and which of them all engines share."""
