"""The edits that keep a job from hanging or crashing, even when it loses a rank."""

from hvdlm.cluster.horovod_edits.patching import Edit, after

_PROCESS_SET = "  assert(global_context.IsEnabled());\n"
_MEETING = "#if HAVE_GLOO\n#if HAVE_MPI\n  if (global_mpi_context.IsEnabled()) {\n    // Initialize gloo context if"
_MET = "    state.process_set_table.Initialize(global_gloo_context);\n  }\n"
_MEET_AGAIN = """\
  break;
  } catch (const std::exception& error) {
    bool removed = std::string(error.what()).find("removed from elastic job") != std::string::npos;
    if (removed || attempt == 5 || !GetBoolEnvOrDefault(HOROVOD_ELASTIC, false)) throw;
    LOG(WARNING) << "The ranks could not meet, and try again: " << error.what();
    state.process_set_table.Finalize(global_gloo_context, SHUT_DOWN_ERROR);
    global_gloo_context.Finalize();
  }
"""
_DISCOVER = """\
        exit_code = safe_shell_exec.execute(
            self._discovery_script, stdout=stdout)
"""
_DISCOVER_CHEAPLY = """\
        import subprocess
        done = subprocess.run(
            self._discovery_script, shell=True, stdout=subprocess.PIPE, text=True, start_new_session=True)
        stdout.write(done.stdout)
        exit_code = done.returncode
"""


def for_running() -> list[Edit]:
    parse = "    args = parser.parse_args()\n"
    return [
        # Else the chosen interface is ignored, and hosts whose name resolves to loopback cannot be reached.
        Edit(
            "horovod/common/gloo/gloo_context.cc",
            _PROCESS_SET,
            _PROCESS_SET + "  gloo_iface_ = global_context.gloo_iface_;\n",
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
        # Else one group that has met makes the launcher lose count of the others. It then keeps their addresses, and
        # a second init() connects to ports that are closed.
        Edit(
            "horovod/runner/http/http_server.py",
            "self.server.finished_list.clear()",
            "del self.server.finished_list[scope]",
        ),
        # Else an elastic launcher starts a new Python every second, at the cost of the ranks on its host.
        Edit("horovod/runner/elastic/discovery.py", _DISCOVER, _DISCOVER_CHEAPLY),
        # Else the launcher waits for ever for a host that has lost power.
        after("horovod/runner/util/remote.py", "-o PasswordAuthentication=no", " -o ServerAliveInterval=60"),
    ]


def for_outliving_a_rank() -> list[Edit]:
    enqueuing = "  ThrowIfError(common::CheckInitialized());\n"
    not_fixed = " {\n    Eigen::VectorXd v = TunableParameter::BestValue();"
    starting = "void Controller::Initialize() {\n"
    declaration = "  void RemoveCachedTensor("
    return [
        # Else a rank that has seen the failure keeps its sockets open, and those that wait for it hear nothing.
        Edit("horovod/common/gloo/gloo_context.cc", _PROCESS_SET, _PROCESS_SET + "  enabled_ = true;\n"),
        # After a failure Horovod frees tensors, which takes the GIL, while it holds a lock that this call waits for.
        Edit(
            "horovod/torch/mpi_ops_v2.cc", enqueuing, enqueuing + "  pybind11::gil_scoped_release no_gil;\n", times=18
        ),
        # Else a second init() crashes if both the cycle time and the fusion threshold are set.
        Edit(
            "horovod/common/parameter_manager.cc",
            "else" + not_fixed,
            "else if (!fixed_values_.count(variable))" + not_fixed,
        ),
        # Else a rank that dies while the others regroup makes them abort.
        Edit(
            "horovod/common/operations.cc",
            _MEETING,
            _MEETING.replace("\n", "\n  for (int attempt = 1;; ++attempt) try {\n", 1),
        ),
        Edit("horovod/common/operations.cc", _MET, _MET + _MEET_AGAIN),
        # Else collectives that the failure cut short still count after a second init().
        Edit(
            "horovod/common/controller.cc",
            starting,
            starting + "  message_table_.clear();\n  stall_inspector_.Clear();\n",
        ),
        Edit(
            "horovod/common/stall_inspector.h",
            declaration,
            "  void Clear() { cached_tensor_table.clear(); uncached_tensor_table.clear(); }\n" + declaration,
        ),
    ]
