"""The engine process's entry point."""

import json
import logging
import os

from attnd.errors import StartupError
from attnd.ipc.control import StartupFailed
from attnd.ipc.process import ParentLink


def main() -> None:
    parent = ParentLink()
    # By default torch's idle threads spin, on cores that the HTTP workers need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        # Imported only now: importing torch takes seconds, during which the parent may die.
        from attnd.engine.loop import EngineLoop

        device, *numbers = parent.arguments
        EngineLoop(parent, device, *map(json.loads, numbers)).run()
    except StartupError as error:
        parent.send(StartupFailed(str(error)))
    except BaseException:
        logging.getLogger("attnd.engine").exception("the engine failed")
    os._exit(1)  # an ordinary exit would wait for the other threads


if __name__ == "__main__":
    main()
