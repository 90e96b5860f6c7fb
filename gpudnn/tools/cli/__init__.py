"""The `gpudnn` command.

`options` reads the words, `lines` follows them through files and logs, `cases` makes an op of each problem, `bench`
checks and times it, and `report` shows the results.
"""

from gpudnn.tools.cli.commands import main, measure

__all__ = ["main", "measure"]
