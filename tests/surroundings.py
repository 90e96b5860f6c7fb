"""Stand-ins for what surrounds gpudnn in a user's program: other processes, and other libraries."""

import os
import subprocess
import sys
from textwrap import dedent

# Without -P, the checkout's `gpudnn` folder, which is only part of the package, would hide the installed one.
PYTHON = (sys.executable, "-P")
PRELUDE = "import sys\nimport numpy as np\nimport gpudnn as dnn\n"
PATIENCE = 300  # seconds, after which it counts as a hang


def start(script, *arguments, **environment):
    command = [*PYTHON, "-c", PRELUDE + dedent(script), *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """What it printed. It must end well, with nothing on stderr."""
    with process:
        try:
            output, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, ""), errors
    return output.strip()


def python(script, *arguments, **environment):
    return finish(start(script, *arguments, **environment))


class Foreign:
    """An array of a library that gpudnn knows only through DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()
