import os
import time
from queue import Empty

from nbval.kernel import RunningKernel

# nbval's kernels inherit this. Progress bars and the slider would differ from the saved outputs.
os.environ["TQDM_DISABLE"] = "1"


def await_reply(kernel, message, timeout, wait=RunningKernel.await_reply):
    """nbval would wait out its whole timeout, half an hour, for a kernel that has died."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return wait(kernel, message, 1)
        except Empty:
            if not kernel.is_alive():
                raise RuntimeError("the kernel died in this cell") from None
            if time.monotonic() > deadline:
                raise


RunningKernel.await_reply = await_reply
