"""Tells PyInstaller what it cannot see for itself. pyproject.toml names this as its entry point."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
