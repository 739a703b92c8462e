"""Sending work that may hold a user's transform to Dask workers, or to other processes."""

import pickle
from typing import Any

from gpuload.errors import ClusterError, OptionTypeError, one_line


def pickle_for_workers(
    work: object,
    problem: str = "transform cannot be sent to Dask workers",
    fix: str = "Make what cannot be pickled inside it.",
) -> bytes:
    """Unlike plain pickle, this can send a lambda, or a function from a notebook. The texts are for the error."""
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(work))
    except Exception as error:
        raise OptionTypeError(f"{problem}: {one_line(error)}. {fix}") from error


def unpickle_on_worker(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise ClusterError(
            f"A Dask worker cannot unpickle transform: {one_line(error)}. Install what it needs on every worker, "
            "or send its module with client.upload_file."
        ) from error
