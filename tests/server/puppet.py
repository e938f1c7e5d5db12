"""`python -m tests.server.puppet FOLDER ARGUMENTS...` is the command line, with a CPU worker that obeys files there."""

import sys
import time
from pathlib import Path

from hwspec.cli import main
from hwspec.workers.cpu import CPUWorker

POISON = 263  # a padding row of the tiny model: a step that reads it in a prompt gives that row NaN states


def obey(cues):
    load_model, forward = CPUWorker.load_model, CPUWorker.forward

    def wait():
        while (cues / "hold").exists():
            time.sleep(0.005)

    def held_load(self):
        wait()
        load_model(self)

    def cued_forward(self, window):
        wait()
        if (cues / "raise").exists():
            raise RuntimeError("the puppet's fault")
        hidden = forward(self, window)
        if (cues / "poison").exists():
            hidden = hidden.masked_fill((window.token_ids == POISON)[:, None], float("nan"))
        return hidden

    CPUWorker.load_model, CPUWorker.forward = held_load, cued_forward


if __name__ == "__main__":
    obey(Path(sys.argv[1]))
    sys.exit(main(sys.argv[2:]))
