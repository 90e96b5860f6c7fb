"""What all engines share: their interface, programs, the kernel cache, memory pools and array interchange."""
