"""Ways to look at gpudnn's work: the command line, `compare`, the log, and their notation."""
