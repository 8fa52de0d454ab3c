"""A rank's share of the cores, on a made-up machine of 128, and under the real torchrun."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.ranks import HOST, ROOT, LoopbackStore, kill_trees
from tests.support.warm import warm_python
from wdsload.job import cores
from wdsload.job.job import Job

TORCHRUN = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "8"}
DEEPSPEED = {"LOCAL_RANK": "0", "LOCAL_SIZE": "8"}
MPIRUN = {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}
SRUN = {"SLURM_STEP_TASKS_PER_NODE": "8(x2),7"}
ONE_A_NODE = {"SLURM_STEP_TASKS_PER_NODE": "1(x4)"}
SHELL = SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}
HIDDEN = None  # the environment of another user's process


@pytest.fixture
def machine(launch, monkeypatch, tmp_path):
    """Takes this process and its ancestors, each as its variables and its number of cores."""
    monkeypatch.setattr(cores, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "cpu_count", lambda: 128)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    def machine(*processes, version=2, group="/job/step", root="/", files=None):
        launch(processes[0][0])
        allowed = {}
        for pid, (variables, count) in enumerate(processes, os.getpid()):
            allowed[pid] = set(range(count))
            write(f"proc/{pid}/stat", f"{pid} (a) b) S {pid + 1} 1 1")
            names = ["0:"] if version == 2 else ["4:cpu,cpuacct", "3:cpuset"]
            write(f"proc/{pid}/cgroup", "\n".join(f"{name}:{group}" for name in names))
            if variables is not HIDDEN:
                write(f"proc/{pid}/environ", "".join(f"{k}={v}\0" for k, v in variables.items()))
        mounts = {"sys": "cgroup2 cgroup2 rw"}
        if version == 1:
            mounts = {"sys/cpu": "cgroup x rw,cpu,cpuacct", "sys/cpuset": "cgroup x rw,cpuset"}
        lines = [f"2 1 0:9 {root} {tmp_path / at} rw shared:4 - {of}" for at, of in mounts.items()]
        write("proc/self/mountinfo", "\n".join(["1 0 8:1 / / rw - ext4 /dev/sda rw", *lines]))
        for name, text in (files or {}).items():
            write(f"sys/{name}", text)
        monkeypatch.setattr(os, "sched_getaffinity", allowed.__getitem__, raising=False)

    return machine


@pytest.mark.parametrize("bound_to", [128, 64, 16, 2])
@pytest.mark.parametrize("scripts", [0, 2])
@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        (TORCHRUN, {}),
        (DEEPSPEED, {}),
        (MPIRUN, {}),
        ({"MPI_LOCALNRANKS": "8"}, {}),
        (SRUN, HIDDEN),
        (ONE_A_NODE | TORCHRUN, ONE_A_NODE),
        (ONE_A_NODE | MPIRUN, ONE_A_NODE),
    ],
)
def test_eight_ranks_get_16_each_if_they_may_use_them(
    machine, variables, launcher, scripts, bound_to
):
    machine(*[(variables, bound_to)] * (1 + scripts), (launcher, 128))
    assert Job.cores() == min(16, bound_to)


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        pytest.param([({}, 128)], 128, id="alone"),
        pytest.param([({}, 32), ({}, 128)], 32, id="alone under taskset"),
        pytest.param([(TORCHRUN, 32), ({}, 32), ({}, 128)], 4, id="torchrun under taskset"),
        pytest.param([(TORCHRUN, 32), ({}, 64), ({}, 128)], 8, id="bound within taskset"),
        pytest.param([(MPIRUN, 64), ({}, 1)], 16, id="only the launcher is on one core"),
        pytest.param([(MPIRUN | TORCHRUN, 64), (MPIRUN, 64), ({}, 128)], 16, id="accelerate"),
        pytest.param([(SHELL, 128), (HIDDEN, 128)], 128, id="an interactive shell"),
        pytest.param([({"LOCAL_SIZE": "96"}, 128)], 128, id="a crop's size"),
        pytest.param([({"LOCAL_WORLD_SIZE": "200"}, 128), ({}, 128)], 1, id="too many ranks"),
    ],
)
def test_the_job_has_the_cores_of_its_launcher(machine, processes, expected):
    machine(*processes)
    assert Job.cores() == expected


@pytest.mark.parametrize(("node", "expected"), [*enumerate([16, 16, 32, 64, 64, 128])])
def test_each_slurm_node_divides_by_its_own_tasks(machine, node, expected):
    variables = {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4,2(x2),1", "SLURM_NODEID": str(node)}
    machine((variables, 128), (HIDDEN, 128))
    assert Job.cores() == expected


def test_a_slurm_node_s_number_does_not_touch_another_launcher_s_count(machine):
    node = ONE_A_NODE | {"SLURM_NODEID": "3"}
    machine((node | TORCHRUN, 128), (node, 128))
    assert Job.cores() == 16


@pytest.mark.parametrize("variables", [{}, ONE_A_NODE])
def test_ranks_that_a_framework_starts_share_their_own_cores(machine, variables):
    machine((variables, 32), ({}, 128))
    assert Job.cores(4) == 8


@pytest.mark.parametrize(
    ("version", "name"),
    [(2, "job/cpuset.cpus.effective"), (1, "cpuset/job/step/cpuset.effective_cpus")],
)
def test_the_cpuset_stands_in_for_a_launcher_that_is_hidden(machine, version, name):
    machine((SRUN, 32), (HIDDEN, 128), version=version, files={name: "0-31,40,64-94"})
    assert Job.cores() == 8


def limits(version, quotas):
    if version == 2:
        return {f"{at}/cpu.max": f"{int(n * 1000) or 'max'} 1000" for at, n in quotas.items()}
    files = {f"cpu/{at}/cpu.cfs_quota_us": f"{int(n * 1000) or -1}" for at, n in quotas.items()}
    return files | {f"cpu/{at}/cpu.cfs_period_us": "1000" for at in quotas}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("launcher", [{}, HIDDEN])
@pytest.mark.parametrize(
    ("root", "quotas", "expected"),
    [
        ("/", {"job/step": 0, "job": 0}, 16),
        ("/", {"job/step": 0, "job": 32, "other": 8}, 4),
        ("/", {"job/step": 23.5, "job": 64}, 3),
        ("/", {"job/step": 64, "job": 0, ".": 16}, 2),
        ("/", {"job": 500}, 16),
        ("/job", {"step": 40, ".": 64}, 5),
        ("/elsewhere", {".": 48}, 6),
    ],
)
def test_the_strictest_quota_around_the_job_is_divided(
    machine, version, launcher, root, quotas, expected
):
    files = limits(version, quotas)
    machine((TORCHRUN, 64), (launcher, 128), version=version, root=root, files=files)
    assert Job.cores() == expected


def test_a_quota_limits_a_lone_process(machine):
    machine(({}, 128), files=limits(2, {"job": 0.5}))
    assert Job.cores() == 1


def test_a_system_without_proc_divides_the_machine(launch, monkeypatch, tmp_path):
    launch(TORCHRUN)
    monkeypatch.setattr(cores, "_PROC", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert Job.cores() == 16


# Each real core stands for 32.
PROBE = """
import os
from wdsload.job import cores, job
real = os.sched_getaffinity
os.sched_getaffinity = lambda pid: {32 * core + n for core in real(pid) for n in range(32)}
cores.cpu_quota = lambda pid: None
os.write(1, b"%d " % job.Job.cores())
"""


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_under_torchrun_bound_ranks_behind_a_script_divide_its_cores(tmp_path):
    """Four ranks, two on each of torchrun's two cores, as `--numa-binding=node` puts them."""
    first, *others = sorted(os.sched_getaffinity(0))
    if not others:
        pytest.skip("needs two cores")
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "rank.sh").write_text(
        f"taskset -pc $((LOCAL_RANK < 2 ? {first} : {others[0]})) $$ >/dev/null\n"
        '"$1" probe.py\nexit $?\n'
    )
    (tmp_path / "agent.py").write_text(
        f"import os, torch.distributed.run\nos.sched_setaffinity(0, {[first, others[0]]})\n"
        "torch.distributed.run.main()\n"
    )
    with LoopbackStore() as store:
        command = [warm_python(), "agent.py", "--nproc-per-node=4", "--no-python"]
        command += [f"--master-addr={HOST}", f"--master-port={store.port}"]
        command += ["sh", "rank.sh", sys.executable]
        env = os.environ | store.env | {"PYTHONPATH": str(ROOT)}
        agent = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
        try:
            assert agent.communicate(timeout=300)[0].split() == ["16"] * 4
        finally:
            kill_trees([agent])
