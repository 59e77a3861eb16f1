"""Carries out the Dockerfile without a container engine, in a fresh Debian that debootstrap makes.

Each step runs under chroot, in a mount namespace that ends with it.
"""

import json
import os
import re
import shlex
import shutil
import ssl
from pathlib import Path

from tests.deploy.manifests import ROOT, dockerfile
from tests.deploy.rigs import output_of, program

_BASE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NETWORK_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL")


class Image:
    def __init__(self, root, **build_arguments):
        self.root, self.user, self.folder = root, "0:0", "/"
        self.variables, self.entry_point, self._arguments = {"PATH": _BASE_PATH}, [], {}
        for name, rest in dockerfile():
            self._carry_out(name, rest, build_arguments)

    def command(self, *words, variables=(), mounts=(), read_only=True):
        """`mounts` has a folder, its place inside, and "ro" or "rw" for each."""
        root = str(self.root)
        script = [["mount", "--bind", root, root]]
        for source, place, mode in mounts:
            Path(root + place).mkdir(exist_ok=True)
            script.append(["mount", "--bind", "-o", mode, str(source), root + place])
        script += [["mount", "--rbind", each, root + each] for each in ("/dev", "/proc")]
        script += [["mount", "-o", "remount,bind,ro", root]] if read_only else []
        pairs = [f"{name}={value}" for name, value in (self.variables | dict(variables)).items()]
        inside = ["env", "-i", "-C", self.folder, *pairs, *map(str, words)]
        script.append(["exec", program("chroot"), f"--userspec={self.user}", root, *inside])
        return ["unshare", "--mount", "sh", "-ec", "\n".join(map(shlex.join, script))]

    def _carry_out(self, name, rest, build_arguments):
        match name:
            case "FROM":
                suite = re.fullmatch(r"debian:(\w+)-slim", rest)[1]
                debootstrap = [program("debootstrap"), "--variant=minbase", suite, self.root]
                output_of("unshare", "--mount", *debootstrap)
                self._arguments |= self._lend_network()
            case "RUN":
                step = self.command("sh", "-c", rest, variables=self._arguments, read_only=False)
                output_of(*step)
            case "COPY":
                self._copy(*rest.split())
            case "ARG":
                [(argument, default)] = _pairs(rest).items()
                self._arguments[argument] = build_arguments.get(argument, default)
            case "ENV":
                self.variables |= _pairs(rest.replace("$PATH", self.variables["PATH"]))
            case "WORKDIR":
                self.folder = rest
            case "USER":
                self.user = rest
            case "ENTRYPOINT":
                self.entry_point = json.loads(rest)
            case _:
                assert name == "EXPOSE", f"this rig does not know {name}"

    def _copy(self, *paths):
        destination = self.root / paths[-1].lstrip("/")
        destination.mkdir(parents=True, exist_ok=True)
        for source in (ROOT / path for path in paths[:-1]):
            if source.is_dir():
                ignored = shutil.ignore_patterns("__pycache__")
                shutil.copytree(source, destination, ignore=ignored, dirs_exist_ok=True)
            else:
                shutil.copy(source, destination)

    def _lend_network(self):
        """The host's way to its package mirrors, and the variables that the steps need for it."""
        shutil.copy("/etc/hosts", self.root / "etc/hosts")
        variables = {name: os.environ[name] for name in _NETWORK_VARIABLES if name in os.environ}
        if authorities := ssl.get_default_verify_paths().cafile:
            shutil.copy(authorities, self.root / "run/host.crt")
            variables["PIP_CERT"] = "/run/host.crt"
        return variables


def _pairs(text):
    return dict(word.split("=", 1) for word in shlex.split(text))
