"""``deploy/ssh``, against an sshd on loopback that the tests start, with keys and configuration of their own."""

import getpass
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.testing import assert_close

import etx


@pytest.fixture
def board(needs, tmp_path, runner_processes):
    sshd, keygen, *_ = needs("sshd", "ssh-keygen", "ssh", "g++")
    for name in ("host_key", "user_key"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # As a login script may, it prints before the command does.
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host_key\nAuthorizedKeysFile {tmp_path}/user_key.pub\n"
        f"StrictModes no\nPidFile none\nUsePAM no\nSetEnv ETX_TEST_MARK={runner_processes.mark}\n"
        'ForceCommand echo Welcome; exec sh -c "$SSH_ORIGINAL_COMMAND"\n'
    )
    (tmp_path / "known_hosts").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host_key.pub').read_text()}")
    (tmp_path / "config").write_text(
        f"Host board\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nIdentityFile {tmp_path}/user_key\nUserKnownHostsFile {tmp_path}/known_hosts\n"
    )
    if os.geteuid() == 0:  # An sshd of root's does not start without it.
        Path("/run/sshd").mkdir(exist_ok=True)
    (folder := tmp_path / "it's $HOME; here").mkdir()
    with subprocess.Popen([sshd, "-De", "-f", tmp_path / "sshd_config"], stderr=subprocess.PIPE, text=True) as server:
        assert "listening" in server.stderr.readline()
        options = {"host": "board", "config": str(tmp_path / "config"), "folder": str(folder)}
        flags = ["--runner", "deploy/ssh", *(f"-R{key}={value}" for key, value in options.items())]
        try:
            yield SimpleNamespace(options=options, flags=flags, server=psutil.Process(server.pid))
        finally:
            server.terminate()
    assert not runner_processes(until=0)
    assert not list(folder.iterdir())


def test_verify_and_bench_on_a_board(board, digits, cli):
    digits.save("digits.pte")
    section = cli("verify", "digits.pte", "demo:digits", "--json", *board.flags).json
    assert (section["status"], section["runner"], section["samples"]) == ("passed", "deploy/ssh", 200)
    figures = cli("bench", "digits.pte", "--seconds", 0.1, "--json", *board.flags).json
    assert figures["latency_ms"] > 0
    assert figures["memory_bytes"] > len(digits.buffer)


def test_a_plugins_delegate_is_sent_to_the_board(board, acme, cli):
    acme.supply("source_folder")
    section = cli("verify", acme.result.save("a.pte"), "demo:digits", "--max-samples", 4, "--json", *board.flags).json
    assert (section["status"], section["runner"]) == ("passed", "deploy/ssh")


def test_a_crash_a_hang_and_a_lost_connection(board, endless, runner_processes):
    def failure(cause, **options):
        program = etx.Program(
            endless.buffer, endless.manifest, runner=etx.get_runner("deploy/ssh", **board.options, **options)
        )
        assert_close(program(torch.ones(2)), torch.tensor(16.0))
        (process,) = runner_processes(until=1)
        threading.Timer(0.2, cause, [process]).start()
        with pytest.raises(etx.EtxError) as caught:
            program(torch.ones(4000))
        assert not runner_processes(until=0)
        return caught.value

    def disconnect(_):
        for process in board.server.children(recursive=True):
            if process.name().startswith("sshd"):
                process.kill()

    assert "crashed (SIGSEGV)" in failure(lambda process: process.send_signal(signal.SIGSEGV)).cause
    assert failure(psutil.Process.suspend, timeout=4).code == "timeout"
    lost = failure(disconnect)
    assert (lost.code, lost.exit_code) == ("deploy/no-connection", 4)


def test_a_board_that_cannot_be_used(board, digits, cli):
    digits.save("digits.pte")
    cli("bench", "digits.pte", "--runner", "deploy/ssh").assert_error(2, "host")
    cli("bench", "digits.pte", "--runner", "deploy/ssh", "-R", "host=-oProxyCommand=true").assert_error(
        2, "not the name"
    )
    cli("bench", "digits.pte", *board.flags[:-1], "-Rfolder=/no/such/place").assert_error(4, "-R folder=")
    board.server.terminate()
    time.sleep(0.2)
    cli("bench", "digits.pte", *board.flags).assert_error(4, "could not reach board", "refused")
