"""Chromium, kept to loopback, and `dejarun view`."""

import shutil

from support.project import DEJARUN

_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic", "--disable-gpu"]


def chromium_path():
    return shutil.which("chromium") or shutil.which("chromium-browser")


def launch(playwright):
    return playwright.chromium.launch(executable_path=chromium_path(), args=_FLAGS)


def view(project, *args):
    """The address that the command prints. It is ended with the test."""
    process = project.start(*DEJARUN, "view", "--no-browser", *args)
    url = process.stdout.readline().decode().strip()
    assert url, process.stderr.read().decode()
    return url
