"""What Horovod's last release, which is from 2023, needs changed for today's torch and compilers."""

from dataclasses import dataclass
from pathlib import Path

from hvdlm.errors import UserError

VERSION = "0.28.1"
#: Horovod, Gloo and Flatbuffers use these without including them, which works less with each GCC from 13 on.
_FORGOTTEN_HEADERS = ("cstdint", "stdexcept", "string")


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
    flags = "-pthread -fPIC -Wall -ftree-vectorize"
    includes = "".join(f" -include {header}" for header in _FORGOTTEN_HEADERS)
    return [
        # torch's headers need it. With only the second file changed, linking fails on a duplicate Gloo symbol.
        Edit("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", standard),
        Edit("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", standard),
        Edit("CMakeLists.txt", flags, flags + includes),
        # It is assigned to, in a template that GCC checks from 14 on.
        Edit(
            "third_party/flatbuffers/include/flatbuffers/stl_emulation.h",
            "const size_type count_;",
            "size_type count_;",
        ),
        # Else a CUDA torch demands a toolkit, even for a build that has no GPU code.
        Edit(
            "cmake/Modules/FindPytorch.cmake",
            'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
            "set(Pytorch_CUDA ${HAVE_CUDA})",
        ),
        # Else such a build still tries whichever nvcc it finds, and fails with a broken one.
        Edit(
            "CMakeLists.txt",
            "check_language(CUDA)\nif(NOT CMAKE_CUDA_COMPILER)",
            "if(HOROVOD_GPU_OPERATIONS)\ncheck_language(CUDA)\nendif()\n"
            "if(HOROVOD_GPU_OPERATIONS AND NOT CMAKE_CUDA_COMPILER)",
        ),
        # For `Toolchain.older_runtime`.
        Edit("horovod/torch/CMakeLists.txt", "${Pytorch_LIBRARIES})", "${Pytorch_LIBRARIES} $ENV{HVDLM_LINK_LAST})"),
        # Debugging symbols only lengthen the build.
        Edit("setup.py", "'RelWithDebInfo'", "'Release'"),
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
