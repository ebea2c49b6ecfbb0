"""A FUSE mount that refuses chmod, links and renaming a folder, as CIFS and gcsfuse do.

With the file `no-renames` in it, it renames no file either, as some mounts of object stores.

python limited_mount.py BACKING_FOLDER MOUNT_POINT [TYPE]
"""

import errno
import os
import sys
from pathlib import Path

import mfusepy

_STAT = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid")


class Limited(mfusepy.Operations):
    use_ns = True

    def __init__(self, root):
        self.at = lambda path: Path(root, path.lstrip("/"))

    def refuse(self, *args):
        raise mfusepy.FuseOSError(errno.EPERM)

    chmod = link = symlink = refuse

    def rename(self, old, new):
        if self.at(old).is_dir() or self.at("no-renames").exists():
            self.refuse()
        self.at(old).rename(self.at(new))

    def getattr(self, path, fh=None):
        found = self.at(path).lstat() if path else os.fstat(fh)
        return {name: getattr(found, name) for name in _STAT}

    def readdir(self, path, fh):
        return [".", "..", *(each.name for each in self.at(path).iterdir())]

    def mkdir(self, path, mode):
        self.at(path).mkdir(mode)

    def rmdir(self, path):
        self.at(path).rmdir()

    def unlink(self, path):
        self.at(path).unlink()

    def create(self, path, mode, flags=None):
        return os.open(self.at(path), os.O_RDWR | os.O_CREAT, mode)

    def open(self, path, flags):
        return os.open(self.at(path), flags)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        return os.pwrite(fh, data, offset)

    def truncate(self, path, length, fh=None):
        os.truncate(self.at(path), length)

    def release(self, path, fh):
        os.close(fh)


if __name__ == "__main__":
    options = {"subtype": sys.argv[3]} if sys.argv[3:] else {}
    mfusepy.FUSE(Limited(sys.argv[1]), sys.argv[2], foreground=True, **options)
