"""The edits that let Horovod build with today's torch and compilers."""

from hvdlm.cluster.horovod_edits.patching import Edit

#: Horovod, Gloo and Flatbuffers use these without including them, which works less with each GCC from 13 on.
_FORGOTTEN_HEADERS = ("cstdint", "stdexcept", "string")


def for_building(torch_version: str) -> list[Edit]:
    release = tuple(int(part) for part in torch_version.split(".")[:2])
    standard = f"CMAKE_CXX_STANDARD {20 if release >= (2, 14) else 17}"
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
    ]
