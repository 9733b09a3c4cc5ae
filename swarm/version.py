"""The versions of installed packages, read without importing them."""

from importlib import metadata


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def version() -> str:
    """Of swarm itself. A clone that was never installed has none."""
    return installed("swarm-train") or "unknown"
