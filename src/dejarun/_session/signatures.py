"""Signs each tape as it closes, where the `sign_key` setting asks for that."""

import os
from collections.abc import Callable
from typing import Any

from dejarun._errors import DejarunError, say
from dejarun._settings import Settings


def signing_key(project: str, settings: Settings) -> Any:
    """The key of the `sign_key` setting, or None. Raises `DejarunError` if it cannot be used."""
    if not settings.sign_key:
        return None
    from dejarun._tape import signing

    return signing.load_key(os.path.join(project, os.path.expanduser(settings.sign_key)), private=True)


def sign(path: str, project: str, settings: Settings, warn: Callable[[str], object] = say) -> None:
    """Sign a tape that has just closed, if the settings ask for that. A failure leaves it unsigned."""
    if settings.sign_key and os.path.isfile(path):
        from dejarun._tape import signing

        try:
            signing.sign(path, signing_key(project, settings))
        except (DejarunError, OSError) as error:
            warn(f"a tape is not signed: {getattr(error, 'strerror', None) or error}")
