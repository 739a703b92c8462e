import threading
import time

from gpuload.finalizers import Finalizer, wait_for_dropped


def test_a_cleanup_is_not_over_until_its_arguments_are_freed():
    """An exit does not wait for a cleanup that is over, and aborts if a thread is freeing a tensor."""
    freeing, freed = threading.Event(), threading.Event()

    class Slow:
        def __del__(self):
            freeing.set()
            time.sleep(0.1)
            freed.set()

    Finalizer(threading.Event(), lambda argument: None, Slow())
    assert freeing.wait(20)
    wait_for_dropped()
    assert freed.is_set()
