"""Where an element lies, and which work-item takes it."""
