"""Jobs on two hosts that share no folder, started by the command in docs/parallel.md."""

import contextlib
import re
import shlex
import time

import pytest

import paddle_fast as pf
from paddle_fast.cli._journal import Journal
from paddle_fast.cli._main import main
from tests.support import host_job, tiny
from tests.support.hosts import ADDRESSES, PATIENCE, ROOT, two_hosts
from tests.support.tiny import JOB_LINES, JOB_TRANSLATIONS

(DOCUMENTED,) = re.findall(
    r"```text\n([^`]*--nnodes[^`]*)\n```", (ROOT / "docs/parallel.md").read_text("utf-8")
)
LAUNCHER = DOCUMENTED[: DOCUMENTED.index("samples/split_model.py")]
TRANSLATE = ["translate", "model", "--input", "in", "--output", "results/out"]
NUMBERS = set(range(1, len(JOB_LINES) + 1))


@pytest.fixture
def disks(tmp_path):
    disks = [tmp_path / "disks" / name for name in "01"]
    for disk in disks:
        tiny.write_folder(disk / "model")
        (disk / "in").write_text("\n".join(JOB_LINES), "utf-8")
        (disk / "results").mkdir()
        (disk / "samples").symlink_to(ROOT / "samples")
    return disks


@contextlib.contextmanager
def running(disks, command):
    with two_hosts(disks) as hosts:
        for number, host in enumerate(hosts):
            host.start(command, FIRST=ADDRESSES[0], ADDRESS=ADDRESSES[number], NUMBER=str(number))
        yield hosts


def translating(disks):
    """With one rank on each host."""
    job = shlex.join([host_job.__file__, *TRANSLATE])
    return running(disks, f"{LAUNCHER} --nproc_per_node 1 {job}")


@contextlib.contextmanager
def part_way(disks):
    """A job in which each host has kept some lines, and waits to be released."""
    for disk in disks:
        (disk / "hold").touch()
    with translating(disks) as hosts:
        deadline = time.monotonic() + PATIENCE
        while not all((disk / "held").exists() for disk in disks):
            waiting = all(host.is_running() for host in hosts) and time.monotonic() < deadline
            assert waiting, [host.output for host in hosts]
            time.sleep(0.1)
        yield hosts


def release(disks):
    for disk in disks:
        (disk / "hold").unlink()


def take_made(disk):
    """The numbers of the lines that a host has made since this was last asked."""
    numbers = set(map(int, (disk / "made").read_text().split()))
    (disk / "made").write_text("")
    return numbers


def results(disk):
    return sorted(path.name for path in disk.glob("results/*"))


def assert_succeed(hosts):
    for host in hosts:
        assert host.wait() == 0, host.output


def assert_fails(host, message):
    assert host.wait() == 1, host.output
    assert message in host.output, host.output


def assert_finishes(disks, kept):
    """Runs the job, which must make just the lines that are not `kept`. Returns its hosts."""
    with translating(disks) as hosts:
        assert_succeed(hosts)
    assert sorted(n for disk in disks for n in take_made(disk)) == sorted(NUMBERS - kept)
    assert (disks[0] / "results/out").read_text("utf-8").splitlines() == JOB_TRANSLATIONS
    assert [*map(results, disks)] == [["out"], []]
    return hosts


def translate_alone(disk, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(disk)
        main([*TRANSLATE, *flags])


def test_a_cut_link_ends_both_hosts_and_one_resumes_alone(disks, capsys):
    """As in a power cut, no host is told that the other has gone."""
    with part_way(disks) as hosts:
        hosts[1].configure("ip link set eth0 down")
        release(disks)
        assert_fails(hosts[0], "rank 0 cannot reach the others")
        assert_fails(hosts[1], "rank 1 cannot reach the others")
    assert [*map(results, disks)] == [["out.progress0"], ["out.progress1"]]

    translate_alone(disks[1])
    kept = len(take_made(disks[1]))
    assert f"{kept} of the {len(JOB_LINES)} lines were" in capsys.readouterr().err
    assert (disks[1] / "results/out").read_text("utf-8").splitlines() == JOB_TRANSLATIONS
    assert results(disks[1]) == ["out"]


@pytest.mark.parametrize("split", ["", "--tensor 4 --pipeline 1"], ids=["pipeline", "tensor"])
def test_a_model_split_across_the_hosts(disks, split):
    source = max(JOB_LINES, key=len)
    alone = pf.load(disks[0] / "model").generate(source, num_beams=4).texts[0][0]
    with running(disks, f"{DOCUMENTED} {split} --model model {shlex.quote(source)}") as hosts:
        assert_succeed(hosts)
    assert alone
    assert alone in hosts[0].output.splitlines()


# What the hosts run first. Gloo's address is the interface's or else the host name's, and of two
# ranks the one with the higher address calls the other.
NETWORKS = {
    "interface": "export GLOO_SOCKET_IFNAME=eth0",
    "IPv6 interface": "ip -4 address flush eth0; ip address add $ADDRESS/24 dev eth0 label eth0:4\n"
    "ip address add 2001:db8::1$NUMBER/64 dev eth0 nodad; export GLOO_SOCKET_IFNAME=eth0",
    "host name": "hostname lan$NUMBER",
    "host name on the loopback": "ip address add 10.0.0.1$NUMBER/24 dev eth0\n"
    "echo 10.0.0.11 low1 >> hosts; hostname $([ $NUMBER = 0 ] && echo node0 || echo low1)",
}


@pytest.mark.parametrize("network", NETWORKS)
def test_a_job_without_a_launcher_whose_hosts_take_their_own_names_for_the_loopback(disks, network):
    """Debian's /etc/hosts does so, and a Slurm script sets these variables."""
    for number, disk in enumerate(disks):
        lines = [f"127.0.1.1 node{number}", *(f"{a} lan{n}" for n, a in enumerate(ADDRESSES))]
        lines += [f"{ADDRESSES[1 - number]} node{1 - number}", "127.0.0.1 localhost\n"]
        (disk / "hosts").write_text("\n".join(lines))
    script = f"""mount --bind hosts /etc/hosts; unset GLOO_SOCKET_IFNAME; hostname node$NUMBER
        {NETWORKS[network]}
        export PADDLE_DISTRI_BACKEND=gloo PADDLE_MASTER=node0:8090 PADDLE_TRAINERS_NUM=2
        export PADDLE_TRAINER_ID=$NUMBER PADDLE_CURRENT_ENDPOINT=node$NUMBER:6170
        PADDLE_TRAINER_ENDPOINTS=node0:6170,node1:6170 paddle-fast {shlex.join(TRANSLATE)}"""
    with running(disks, f"unshare --uts bash -ec {shlex.quote(script)}") as hosts:
        assert_succeed(hosts[::-1])
    assert (disks[0] / "results/out").read_text("utf-8").splitlines() == JOB_TRANSLATIONS


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_host_ends_the_job_and_both_resume_it(disks, victim):
    with part_way(disks) as hosts:
        hosts[victim].kill()
        release(disks)
        assert_fails(hosts[1 - victim], f"rank {1 - victim} cannot reach the others")
    assert [*map(results, disks)] == [["out.progress0"], ["out.progress1"]]
    made = [*map(take_made, disks)]
    assert 0 < len(made[1 - victim]) < len(JOB_LINES) // 2  # The survivor stops within its share.

    kept = made[0] | made[1]
    first, _ = assert_finishes(disks, kept)
    assert f"{len(kept)} of the {len(JOB_LINES)} lines were finished" in first.output


def leave_progress(disk, monkeypatch, *flags):
    """As one process does that is interrupted. Returns the numbers of the lines that it kept."""

    def interrupted(*arguments):
        for count, finished in enumerate(host_job.watched(*arguments)):
            yield finished
            if count == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(host_job.Translator, "translate", interrupted)
    monkeypatch.setattr(host_job._sources, "_LIVE_BEAMS", 8)
    monkeypatch.setattr(host_job._sources, "_HAND_OVER_MS", 0)
    with pytest.raises(SystemExit):
        translate_alone(disk, *flags)
    assert len(Journal(disk / "results/out", 0).read()) > 1
    return take_made(disk)


def test_two_hosts_resume_one_and_drop_the_progress_of_another_job(disks, monkeypatch):
    leave_progress(disks[0], monkeypatch, "--max-new-tokens", "1")
    assert_finishes(disks, kept=leave_progress(disks[1], monkeypatch))


def test_a_second_host_that_has_lost_its_progress_and_the_folder(disks, monkeypatch):
    (disks[1] / "results").rmdir()
    for host in assert_finishes(disks, kept=leave_progress(disks[0], monkeypatch)):
        assert "rank(s) 1 cannot keep progress beside results/out" in host.output
    assert not (disks[1] / "results").exists()


def test_a_host_that_fails_before_any_work_ends_the_other(disks):
    (disks[1] / "in").unlink()
    with translating(disks) as (first, second):
        assert_fails(second, "No such file or directory: 'in'")
        assert_fails(first, "rank 0 cannot reach the others")
    assert [*map(results, disks)] == [[], []]
