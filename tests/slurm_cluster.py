"""A real SLURM of this machine alone, which keeps its settings and state in one folder."""

import getpass
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager

import psutil

PATIENCE_SECONDS = 900
# The node claims more cores than it may have, so that any machine can run four ranks.
_CONFIG = """\
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
KillWait=120
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=localhost Default=YES
"""


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return result


class Cluster:
    """Runs SLURM's commands against the cluster in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {name: value for name, value in os.environ.items() if "SLURM" not in name}
        self.environment["SLURM_CONF"] = str(folder / "slurm.conf")

    def run(self, *words, check=True):
        done = subprocess.run(
            [*map(str, words)], env=self.environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def submit(self, *words):
        return Job(self, words)


class Job:
    """What `sbatch` made of these arguments."""

    def __init__(self, cluster, words):
        self._cluster, output = cluster, f"--output={cluster.folder}/job-%j.log"
        self.id = cluster.run("sbatch", "--parsable", output, *words).stdout.strip()

    def __getitem__(self, field):
        pairs = self._cluster.run("scontrol", "show", "job", self.id).stdout.split()
        return dict(pair.split("=", 1) for pair in pairs if "=" in pair)[field]

    @property
    def log(self):
        path = self._cluster.folder / f"job-{self.id}.log"
        return path.read_text() if path.exists() else ""

    @property
    def is_over(self):
        return self["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")

    def wait(self):
        """The state that it ends in."""
        wait_for(lambda: self.is_over)
        return self["JobState"]


@contextmanager
def running(folder):
    # srun and torch listen on every address that there is, whatever they are told.
    reachable = [name for name, one in psutil.net_if_stats().items() if one.isup and name != "lo"]
    assert not reachable, "Run `make check-slurm`, which leaves it no network but loopback."
    subprocess.run([_program("ip"), "link", "set", "lo", "up"], check=True)
    # glibc resolves no address for SLURM while 127.0.0.1 is the only one.
    subprocess.run([_program("ip"), "address", "replace", "127.0.0.2/8", "dev", "lo"], check=True)
    (folder / "spool").mkdir()
    (folder / "slurm.conf").write_text(_CONFIG.format(user=getpass.getuser(), folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    cluster = Cluster(folder)
    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(name, *arguments):
            daemon = subprocess.Popen(
                [_program(name), *arguments], env=cluster.environment, cwd=folder, stdout=log, stderr=log
            )
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)
            return daemon

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemons = [start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)]

        def has_failed():
            return any(daemon.poll() is not None for daemon in daemons)

        wait_for(lambda: has_failed() or (folder / "munge.socket").exists())
        daemons += [start("slurmctld", "-D"), start("slurmd", "-D", "-N", "localhost")]
        wait_for(lambda: has_failed() or "idle\n" in cluster.run("sinfo", "-ho", "%t", check=False).stdout)
        assert not has_failed(), f"SLURM did not start:\n{(folder / 'daemons.log').read_text()}"
        yield cluster


def _program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    assert found, f"{name} is not installed. docs/development.md says how to install SLURM."
    return found
