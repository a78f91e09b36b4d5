"""Runs `paddle-fast` in small batches, so that test_hosts.py can watch and pause the job.

It lists each line that it has finished in the file `made`. Once it has kept the first lines that
are not blank, it makes the file `held`, and waits for as long as there is a file `hold`.
"""

import time
from pathlib import Path

from paddle_fast.cli._main import main
from paddle_fast.generation import _sources
from paddle_fast.generation._translation import Translator


def watched(*arguments, translate=Translator.translate):
    for finished in translate(*arguments):
        with open("made", "a") as made:
            made.writelines(f"{number}\n" for number in finished)
        yield finished
        while Path("hold").exists() and any(line.tokens for line in finished.values()):
            Path("held").touch()
            time.sleep(0.1)


if __name__ == "__main__":
    Translator.translate, _sources._LIVE_BEAMS, _sources._HAND_OVER_MS = watched, 8, 0
    main()
