"""The engine process."""

import json
import logging
import os

from attnd.engine.child import Parent
from attnd.engine.messages import Refused
from attnd.errors import StartupError


def main() -> None:
    parent = Parent()
    # By default torch's idle threads spin, on cores that the HTTP workers need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        # Only now: importing torch takes seconds, during which the parent may die.
        from attnd.engine.loop import Loop

        device, *numbers = parent.arguments
        Loop(parent, device, *map(json.loads, numbers)).run()
    except StartupError as error:
        parent.send(Refused(str(error)))
    except BaseException:
        logging.getLogger("attnd.engine").exception("the engine failed")
    os._exit(1)  # an ordinary exit would wait for the other threads


if __name__ == "__main__":
    main()
