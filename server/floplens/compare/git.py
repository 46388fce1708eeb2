"""The little that is asked of git. Nothing here changes a repository."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from floplens.source.text import canonical

TIMEOUT_S = 60


class GitError(ValueError):
    pass


def _git(folder: str, *arguments: str, given: bytes = b"") -> bytes:
    try:
        done = subprocess.run(
            ["git", "--literal-pathspecs", *arguments],
            cwd=folder,
            input=given,
            capture_output=True,
            timeout=TIMEOUT_S,
            env={**os.environ, "GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1"},
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitError(f"git cannot be run: {error}") from None
    if done.returncode:
        raise GitError(done.stderr.decode(errors="replace").strip().removeprefix("fatal: "))
    return done.stdout


def _line(folder: str, *arguments: str) -> str:
    return os.fsdecode(_git(folder, *arguments)).rstrip("\r\n")


class Commit(NamedTuple):
    top: str
    """The repository's folder."""
    id: str

    def changed_since(self, later: "Commit | None" = None) -> set[str]:
        """The tracked files that are different in a later commit, or else on disk."""
        ids = [self.id, later.id] if later else [self.id]
        names = _git(self.top, "diff", "--name-only", "--no-renames", "--no-ext-diff", "-z", *ids, "--")
        return {canonical(os.path.join(self.top, os.fsdecode(name))) for name in names.split(b"\0") if name}

    def files(self, folder: str) -> Iterator[tuple[str, str, int]]:
        """The path from the top, the id and the size of each ordinary file beneath `folder`."""
        listing = _git(
            self.top, "ls-tree", "-r", "-l", "-z", self.id, "--", os.path.relpath(folder, self.top)
        )
        for entry in filter(None, listing.split(b"\0")):
            facts, _, name = entry.partition(b"\t")
            mode, _, blob, size = facts.decode().split()
            if mode.startswith("100") and size.isdecimal():
                yield os.fsdecode(name), blob, int(size)

    def contents(self, blobs: Sequence[str]) -> Iterator[bytes]:
        data, at = _git(self.top, "cat-file", "--batch", given="".join(f"{b}\n" for b in blobs).encode()), 0
        for _ in blobs:
            start = data.index(b"\n", at) + 1
            end = start + int(data[at:start].split()[2])
            yield data[start:end]
            at = end + 1


def commit(path: str, revision: str) -> Commit:
    """In the repository of the file `path`. `a...b` is the commit at which the two parted."""
    folder = os.path.dirname(path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    try:
        top = canonical(_line(folder, "rev-parse", "--show-toplevel"))
    except GitError as error:
        raise GitError(f"{path} has no git history: {error}") from None
    first, parted, second = revision.partition("...")
    try:
        if parted:
            return Commit(
                top, _line(top, "merge-base", "--end-of-options", first or "HEAD", second or "HEAD")
            )
        return Commit(top, _line(top, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"))
    except GitError:
        raise GitError(f"the repository {top} has no revision {revision}") from None
