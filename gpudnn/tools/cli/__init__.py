"""The `gpudnn` command.

`options` reads the words, `cases` joins each problem to them, `runner` checks and times, and `report` shows it.
"""

from gpudnn.tools.cli.commands import main, measure

__all__ = ["main", "measure"]
