"""Building Horovod's last release, which is from 2023, for the PyTorch in this environment."""

import hashlib
import importlib.util
import logging
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
from tqdm import tqdm

from hvdlm import files
from hvdlm.errors import RunError, UserError

log = logging.getLogger(__name__)

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# horovodrun imports distutils, which only setuptools provides from Python 3.12 on.
REQUIREMENTS = ["setuptools", "wheel", "cffi", "cloudpickle", "packaging", "psutil", "pyyaml"]
PIP = [sys.executable, "-m", "pip"]
_PROOF = """
import torch, horovod.torch as hvd
hvd.init()
total = hvd.allreduce(torch.tensor([hvd.rank() + 1.0]), op=hvd.Sum, name="proof").item()
assert (hvd.size(), total) == (2, 3.0), (hvd.size(), total)
hvd.barrier()
"""


@dataclass(frozen=True)
class Edit:
    path: str
    old: str
    new: str

    def apply(self, root: Path) -> None:
        text = (root / self.path).read_text(encoding="utf-8")
        if (count := text.count(self.old)) != 1:
            raise UserError(f"{self.path} holds {self.old!r} {count} times, not once; use Horovod {VERSION}'s source")
        (root / self.path).write_text(text.replace(self.old, self.new), encoding="utf-8")


def edits(torch_version: str) -> list[Edit]:
    release = tuple(int(part) for part in torch_version.split(".")[:2])
    standard = f"CMAKE_CXX_STANDARD {20 if release >= (2, 14) else 17}"
    process_set = "  assert(global_context.IsEnabled());\n"
    parse = "    args = parser.parse_args()\n"
    return [
        # torch's headers need it. With only the second file changed, linking fails on a duplicate Gloo symbol.
        Edit("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", standard),
        Edit("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", standard),
        # Else the chosen interface is ignored, and hosts whose name resolves to loopback cannot be reached.
        Edit(
            "horovod/common/gloo/gloo_context.cc",
            process_set,
            process_set + "  gloo_iface_ = global_context.gloo_iface_;\n",
        ),
        # Else the stall inspector sees no ranks, and a stalled job hangs for ever.
        Edit("horovod/common/gloo/gloo_controller.cc", "global_ranks_.reserve(", "global_ranks_.resize("),
        # Else a build with MPI turns plain horovodrun into mpirun, which spins while it waits and leaves a
        # signalled job one second to save. `horovodrun --mpi` still gives that.
        Edit(
            "horovod/runner/launch.py",
            parse,
            parse + "    args.use_gloo = args.use_gloo or not (args.use_mpi or args.use_jsrun or args.mpi_args)\n",
        ),
    ]


@dataclass(frozen=True)
class Target:
    """What a wheel is built for."""

    torch_version: str
    cuda_home: Path | None
    nccl_home: Path | None
    mpi: Path | None

    @property
    def key(self) -> str:
        facts = (self, sysconfig.get_config_var("SOABI"), edits(self.torch_version))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]

    @property
    def engines(self) -> str:
        return ", ".join(["Gloo"] + ["NCCL"] * bool(self.nccl_home) + ["MPI"] * bool(self.mpi))


def find_target(env: Mapping[str, str]) -> Target:
    import torch

    cuda_home = nccl_home = None
    if torch.version.cuda:
        cuda_home, nccl_home = _find_toolkit(env), _find_nccl(env)
        if not (cuda_home and nccl_home):
            log.warning(
                "no %s found, so Horovod gets no NCCL and GPU training will use torch's. To build with it, set %s.",
                *(("NCCL", "HOROVOD_NCCL_HOME") if cuda_home else ("CUDA toolkit", "CUDA_HOME")),
            )
            cuda_home = nccl_home = None
    mpi = None if env.get("HOROVOD_WITHOUT_MPI") == "1" else shutil.which("mpicxx", path=env.get("PATH"))
    return Target(str(torch.__version__), cuda_home, nccl_home, Path(mpi) if mpi else None)


def _find_toolkit(env: Mapping[str, str]) -> Path | None:
    # The nvcc on PATH may be a wrapper outside the toolkit, so a candidate must hold the headers too.
    nvcc = shutil.which("nvcc", path=env.get("PATH"))
    homes = [env.get("HOROVOD_CUDA_HOME"), env.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1]]
    for home in map(Path, filter(None, [*homes, "/usr/local/cuda"])):
        if (home / "bin/nvcc").exists() and (home / "include/cuda_runtime.h").exists():
            return home.resolve()
    return None


def _find_nccl(env: Mapping[str, str]) -> Path | None:
    homes = [env.get("HOROVOD_NCCL_HOME"), *(Path(entry, "nvidia/nccl") for entry in sys.path)]
    return next((Path(home) for home in homes if home and Path(home, "include/nccl.h").exists()), None)


def install(env: Mapping[str, str], cache: Path, source: Path | None, force: bool) -> Target:
    """Install the cached wheel for this torch, building it first if need be, and prove that it works."""
    if source:
        _check_archive(source)
    if not importlib.util.find_spec("pip"):
        raise UserError(f"this environment has no pip; run `{sys.executable} -m ensurepip` first")
    target = find_target(env)
    folder = cache / f"horovod-{target.key}"
    if force or _installed_version() != f"{VERSION}+hvdlm.{target.key}":
        build = force or not any(folder.glob("*.whl"))
        if build:
            _check_compiler(env)
        cmake = ["cmake"] if build and not shutil.which("cmake", path=env.get("PATH")) else []
        _run([*PIP, "install", *REQUIREMENTS, *cmake], env, "installing Horovod's requirements")
        if build:
            _build(target, env, source, folder)
        wheel = next(folder.glob("*.whl"))
        log.info("Installing %s", wheel)
        _run([*PIP, "install", "--force-reinstall", "--no-deps", "--no-index", str(wheel)], env, "installing Horovod")
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", "2"]
    _run([*launcher, sys.executable, "-c", _PROOF], env, "the two-rank allreduce (--force rebuilds Horovod)")
    return target


def _installed_version() -> str | None:
    try:
        return metadata.version("horovod")
    except metadata.PackageNotFoundError:
        return None


def _check_compiler(env: Mapping[str, str]) -> None:
    for role, program in [("C++ compiler", env.get("CXX") or "c++"), ("make", "make")]:
        if not shutil.which(program.split()[0], path=env.get("PATH")):
            raise UserError(
                f"building Horovod needs a {role}, and `{program}` was not found. Install it (Debian, Ubuntu: "
                "`apt-get install g++ make`; on a cluster: `module load gcc`), or train without Horovod: "
                "`hvdlm-train --nproc N`"
            )


def _check_archive(archive: Path) -> None:
    if not archive.is_file() or files.sha256(archive) != SHA256:
        raise UserError(f"{archive} is not PyPI's horovod-{VERSION}.tar.gz, whose sha256 is {SHA256}; fetch that file")


def _download(env: Mapping[str, str], work: Path) -> Path:
    # With a hash in the requirement, pip checks the archive before it runs any of it.
    (work / "source.txt").write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-binary", "horovod", "--no-build-isolation", "--dest", str(work)]
    what = f"downloading Horovod (with no package index, pass --source horovod-{VERSION}.tar.gz)"
    _run([*PIP, "download", *options, "-r", str(work / "source.txt")], env, what)
    return work / f"horovod-{VERSION}.tar.gz"


def _build(target: Target, env: Mapping[str, str], source: Path | None, folder: Path) -> None:
    log.info("Building Horovod %s with %s for torch %s: a few minutes", VERSION, target.engines, target.torch_version)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="hvdlm-horovod-") as name:
        work = Path(name)
        archive = source or _download(env, work)
        _check_archive(archive)
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(work)
        root = work / f"horovod-{VERSION}"
        for edit in edits(target.torch_version):
            edit.apply(root)
        command = [*PIP, "wheel", "-v", "--no-deps", "--no-build-isolation", "--wheel-dir", str(work), str(root)]
        _compile(command, _build_env(target, env, folder), folder / "build.log")
        wheel = next(work.glob("*.whl"))
        with files.atomic(folder / wheel.name) as temporary:
            shutil.copyfile(wheel, temporary)


def _build_env(target: Target, env: Mapping[str, str], folder: Path) -> dict[str, str]:
    jobs = max(1, min(psutil.cpu_count() or 1, psutil.virtual_memory().available >> 31))  # 2 GB a compiler
    result = {
        **env,
        **{f"HOROVOD_{name}": "1" for name in ["WITH_PYTORCH", "WITH_GLOO", "WITHOUT_TENSORFLOW", "WITHOUT_MXNET"]},
        "HOROVOD_WITH_MPI" if target.mpi else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_LOCAL_VERSION": f"hvdlm.{target.key}",
        "MAKEFLAGS": f"-j{jobs}",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses Gloo's older minimum
        "PATH": f"{env.get('PATH', '')}:{sysconfig.get_path('scripts')}",  # where pip puts cmake
    }
    if target.cuda_home and target.nccl_home:
        # torch's NCCL package has no unversioned library name for the linker to find.
        links = folder / "nccl"
        (links / "lib").mkdir(parents=True, exist_ok=True)
        library = next(target.nccl_home.glob("lib*/**/libnccl.so.2"), target.nccl_home / "lib/libnccl.so")
        for link, real in [
            ("include", target.nccl_home / "include"),
            ("lib/libnccl.so", library),
            ("lib/libnccl.so.2", library),
        ]:
            (links / link).unlink(missing_ok=True)
            (links / link).symlink_to(real)
        result.update(
            HOROVOD_GPU_OPERATIONS="NCCL",
            HOROVOD_NCCL_LINK="SHARED",
            HOROVOD_NCCL_HOME=str(links),
            HOROVOD_CUDA_HOME=str(target.cuda_home),
            CUDA_HOME=str(target.cuda_home),
        )
    return result


def _compile(command: Sequence[str], env: Mapping[str, str], log_path: Path) -> None:
    process = subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    assert process.stdout
    errors = []
    with process, open(log_path, "w", encoding="utf-8") as output, tqdm(total=100, unit="%", disable=None) as bar:
        done = 0
        for line in process.stdout:
            output.write(line)
            if re.search(r"error:|CMake Error", line):
                errors.append(line.strip()[:300])
            if (match := re.match(r"\s*\[ *(\d+)%\]", line)) and (percent := int(match[1])) > done:
                bar.update(percent - done)
                if bar.disable and percent // 10 > done // 10:
                    log.info("  compiled %d%%", percent)
                done = percent
    if process.returncode:
        raise RunError("\n".join([f"Horovod did not build; the whole output is in {log_path}", *errors[:3]]))


def _run(command: Sequence[str], env: Mapping[str, str], what: str) -> None:
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RunError("\n".join([f"{what} failed:", *(done.stdout + done.stderr).splitlines()[-8:]]))
