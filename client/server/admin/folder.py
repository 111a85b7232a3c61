"""Keeps the files that an admin's request makes the engine open inside the operator's folder."""

import os
import reprlib
from pathlib import Path

from hotloop.client.fleet.stamps import weight_files
from hotloop.client.server.errors import ApiError
from hotloop.protocol.errors import InvalidRequestError


def confine(field: str, given: str, admin_folder: str | None) -> str:
    """The real path of a folder, which is given whole or relative to the operator's.

    The result is absolute and exists, so the engine never takes it for a name on the Hub.
    """
    if admin_folder is None:
        raise _forbidden(field, "no path is opened unless the server has --admin-folder")
    try:
        root = Path(os.path.realpath(admin_folder))
        folder = Path(os.path.realpath(root / given))
        # Before anything else, so that the reply says nothing of what exists outside.
        if not folder.is_relative_to(root):
            raise _forbidden(field, f"{reprlib.repr(given)} is outside --admin-folder")
        if not folder.is_dir():
            raise InvalidRequestError(field, f"{given!r} is not a folder in --admin-folder")
        _stay_inside(field, root, *folder.iterdir())
        _stay_inside(field, root, *weight_files(folder))  # an index can name any path
    except InvalidRequestError:
        raise
    except (OSError, ValueError) as error:  # too long, unreadable, or with a NUL in it
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequestError(field, f"cannot open {reprlib.repr(given)}: {reason}") from None
    return str(folder)


def _stay_inside(field: str, root: Path, *files: Path) -> None:
    for file in files:
        if not Path(os.path.realpath(file)).is_relative_to(root):
            raise _forbidden(field, f"its file {file.name!r} leads outside --admin-folder")


def _forbidden(field: str, problem: str) -> ApiError:
    return ApiError(403, f"{field}: {problem}", param=field, code="path_not_allowed")
