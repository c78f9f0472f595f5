"""`save` and `load`: an `.npz` archive of arrays, with a JSON description of the tree that contains them."""

import json
import os
from typing import Any

import numpy as np

from .deserialization import Deserializer
from .npz import read_arrays, write_arrays
from .registry import FORMAT_VERSION, check_version
from .serialization import Serializer


def save(path: str | os.PathLike[str], x: Any) -> None:
    """Write a tree of jaxgp objects, arrays and containers to a file, atomically and without pickle.

    Classes and functions from outside jaxgp are stored by name, and `load` takes their code from `like`.

    Args:
        path: The output file. No suffix is added. An existing file is replaced and its permissions are kept.
        x: A model, posterior, fit result, prediction or other jaxgp object, or a container of them.

    Raises:
        TypeError: If `x` contains a value that `load` could not restore. The message gives its path in `x`,
            and an existing file is not modified.
    """
    serializer = Serializer()
    content = serializer.serialize(x, "x")
    description = json.dumps({"format": "jaxgp", "version": FORMAT_VERSION, "content": content})
    write_arrays(path, {"description": np.frombuffer(description.encode(), np.uint8), **serializer.arrays})


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read a file that `save` wrote, in this or an earlier release. The file contains no executable code.

    Args:
        path: The input file.
        like: Required only for classes and functions from outside jaxgp, such as a custom kernel or a network:
            any object that contains one of each, or the class itself. It supplies the code, the values that
            functions close over, and the static structure of pytree nodes that are not dataclasses.
            All other values come from the file.

    Returns:
        The saved object.

    Raises:
        ValueError: If the file is damaged, was not written by `save` or has a newer format version, or if `like`
            lacks a class or function that the file refers to.
    """
    arrays = read_arrays(path)
    try:
        description = json.loads(arrays["description"].tobytes())
        version = description["version"] if description["format"] == "jaxgp" else None
    except (KeyError, TypeError, ValueError):
        version = None
    if not isinstance(version, int):
        raise ValueError(f"{path} is not a file that gp.save wrote.")
    check_version(version, str(path))
    return Deserializer(arrays, version, like).deserialize(description["content"])
