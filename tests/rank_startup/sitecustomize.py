"""Python imports this file at the start of every rank that `tests.helpers.python` launches."""

import atexit
import os
import time

# A gloo thread needs the GIL to free the tensors of the last collective. If Python is already
# shutting down by then, the process aborts. Destroying the group does not stop that thread while a
# framework still refers to the group, so each rank gives it a moment before it exits.
if "LOCAL_RANK" in os.environ:
    atexit.register(time.sleep, 0.5)
