import os
import subprocess

import pytest

from wdsload import UsageError
from wdsload.job import launchers
from wdsload.job.job import Job

TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4"}
SRUN = {"SLURM_PROCID": "5", "SLURM_NTASKS": "16", "SLURM_STEP_NUM_TASKS": "8"}
SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "ENVIRONMENT": "BATCH"}
ONE_A_NODE = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_TASKS_PER_NODE": "1"}
SHELL = SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        (TORCHRUN, (2, 4)),
        (SRUN, (5, 8)),
        (SRUN | TORCHRUN, (2, 4)),
        ({"SLURM_PROCID": "3", "SLURM_NTASKS": "6"}, (3, 6)),
        (SBATCH, (0, 1)),
        (SBATCH | SRUN | {"SLURM_STEP_ID": "0"}, (5, 8)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3"}, (1, 3)),
        (ONE_A_NODE | {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}, (5, 8)),
        (ONE_A_NODE | {"MV2_COMM_WORLD_RANK": "5", "MV2_COMM_WORLD_SIZE": "8"}, (5, 8)),
        (ONE_A_NODE | {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "4"}, (5, 8)),
        ({"PMI_RANK": "1", "PMI_SIZE": "4"}, (1, 4)),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290"}, (0, 1)),
        (SHELL, (0, 1)),
        (SHELL | {"PMI_RANK": "0", "PMI_SIZE": "8"}, (0, 1)),
        (SHELL | TORCHRUN, (2, 4)),
        (SHELL | {"SLURM_PROCID": "3"}, (3, 8)),
    ],
)
def test_the_launcher_gives_rank_and_world_size(launch, variables, expected):
    launch(variables)
    assert Job.find(None, None, None)[:2] == expected


@pytest.mark.skipif(not os.path.exists("/proc/self/cmdline"), reason="SLURM runs on Linux")
@pytest.mark.parametrize(
    ("command", "is_warned", "world"),
    [(["bash", "--norc"], True, 1), (["bash", "run.sh"], False, 8), (["cat"], False, 8)],
)
def test_only_an_interactive_shell_runs_alone(launch, tmp_path, warned, command, is_warned, world):
    (tmp_path / "run.sh").write_text("echo; read a; read b")
    launchers._warn_of_shell.cache_clear()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as task:
        # Popen may return before /proc shows the command. Each of them answers this line.
        task.stdin.write(b"echo\n")
        task.stdout.readline()
        launch(SHELL | {"SLURM_TASK_PID": str(task.pid)})
        assert [Job.find(None, None, None).world for _ in "12"] == [world] * 2
    assert len(warned()) == is_warned


@pytest.mark.parametrize(
    ("rank", "world_size", "expected"),
    [(1, 2, (1, 2)), (None, 1, (0, 1)), (None, 4, (2, 4)), (3, None, (3, 4))],
)
def test_arguments_come_before_the_launcher(launch, rank, world_size, expected):
    launch(TORCHRUN)
    assert Job.find(rank, world_size, None)[:2] == expected


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ({}, (2, 2, None), "Rank 2 does not lie in a world of 2"),
        ({}, (-1, 2, None), "rank"),
        ({}, (0, 0, None), "world_size"),
        (TORCHRUN, (None, 2, None), "the rank is unknown"),
        ({"RANK": "x", "WORLD_SIZE": "2"}, (None, None, None), r"\$RANK is 'x'"),
        ({"RANK": "4", "WORLD_SIZE": "2"}, (None, None, None), r"from \$RANK and \$WORLD_SIZE"),
        ({}, (0, 2, object()), "not both"),
        ({}, (None, None, object()), "init_process_group"),
    ],
)
def test_an_impossible_place_is_refused(launch, variables, arguments, message):
    launch(variables)
    with pytest.raises(UsageError, match=message):
        Job.find(*arguments)


@pytest.mark.parametrize("name", ["RANK", "PMIX_RANK", "PALS_RANKID"])
def test_a_rank_without_a_world_size_is_refused(launch, name):
    launch({name: "3"})
    with pytest.raises(UsageError, match=rf"\${name} names a rank.*rank=0, world_size=1"):
        Job.find(None, None, None)
    for place in (3, 4), (0, 1):
        assert Job.find(*place, None)[:2] == place
