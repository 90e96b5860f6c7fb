"""Every kernel of gpudnn, written once for all engines. docs/architecture.md explains how to read them."""
