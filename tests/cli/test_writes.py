"""Whatever goes wrong, a file is the old one or the new one, and keeps all but its content."""

import errno
import os
import resource
import shutil
import signal
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from cli_support import BLOCK, read_files, write_files

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture(params=["linux", "posix"])
def system(request):
    return request.param


@pytest.fixture
def binary(binary, system, request):
    return request.getfixturevalue("posix_binary") if system == "posix" else binary


@pytest.fixture
def model(tmp_path):
    write_files(tmp_path, ["model.py"])
    return tmp_path / "model.py"


@pytest.fixture
def rewritten(run_epweave):
    text = run_epweave("rewrite", "-", input=BLOCK).stdout
    assert text != BLOCK
    return text


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("faults.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library)}


@pytest.fixture
def unprivileged(binary):
    """A folder, and a way to run epweave in it as a user to whom permissions apply."""
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o755)
        program = shutil.copy(binary, scratch)
        folder = Path(scratch, "work")
        write_files(folder, ["model.py", "sub/model.py"])
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        for path in [folder, *folder.rglob("*")] if user else []:
            os.chown(path, NOBODY, NOBODY)

        def run(*arguments):
            command = [program, *arguments]
            return subprocess.run(command, cwd=folder, capture_output=True, check=False, **user)

        yield folder, run


def test_a_link_given_with_its_target_stays_a_link(run_epweave, tmp_path, model, rewritten):
    model.chmod(0o755)
    (tmp_path / "link.py").symlink_to("model.py")
    assert run_epweave("rewrite", "link.py", "model.py").stdout == b"Rewrote model.py\n"
    assert read_files(tmp_path) == {"link.py": rewritten, "model.py": rewritten}
    assert run_epweave("revert", "link.py").stdout == b"Reverted link.py\n"
    assert os.readlink(tmp_path / "link.py") == "model.py"
    assert (model.read_bytes(), stat.S_IMODE(model.stat().st_mode)) == (BLOCK, 0o755)


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o2750])
def test_the_mode_survives_any_umask(run_epweave, model, rewritten, mode):
    model.chmod(mode)
    run_epweave("rewrite", umask=0o077)
    assert (model.read_bytes(), stat.S_IMODE(model.stat().st_mode)) == (rewritten, mode)


@needs_root
def test_the_owner_survives(run_epweave, model, rewritten):
    os.chown(model, 1234, 5678)
    model.chmod(0o4755)
    run_epweave("rewrite")
    status = model.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (1234, 5678, 0o4755)
    assert model.read_bytes() == rewritten


@needs_root
def test_a_file_whose_owner_cannot_be_kept_is_refused(unprivileged):
    folder, run = unprivileged
    os.chown(folder / "model.py", 1234, NOBODY)
    (folder / "model.py").chmod(0o664)
    result = run("rewrite", "model.py")
    assert result.returncode == 2
    assert result.stderr.startswith(b"model.py:1:1: error EP014")
    assert read_files(folder) == {"model.py": BLOCK, "sub/model.py": BLOCK}


@pytest.mark.parametrize("system", ["linux"])
def test_extended_attributes_survive(run_epweave, model, rewritten):
    try:
        os.setxattr(model, "user.note", b"kept\0too")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    run_epweave("rewrite")
    assert (model.read_bytes(), os.getxattr(model, "user.note")) == (rewritten, b"kept\0too")


@pytest.mark.parametrize(
    ("prepare", "code"),
    [
        (lambda path: path.chmod(0o444), b"EP011"),
        (lambda path: os.link(path, path.with_name("cached")), b"EP012"),
    ],
    ids=["read-only", "hard-link"],
)
def test_read_only_and_hard_linked_files_are_refused(run_epweave, model, prepare, code):
    prepare(model)
    result = run_epweave("rewrite")
    assert result.returncode == 2
    assert result.stderr.startswith(b"model.py:1:1: error " + code)
    assert model.read_bytes() == BLOCK
    assert run_epweave("rewrite", "--diff").returncode == 1
    assert run_epweave("revert").returncode == 0  # Nothing to write, so nothing to refuse.


@pytest.mark.parametrize(
    ("path", "mode", "message"),
    [
        ("sub/model.py", 0o200, b"sub/model.py:1:1: error EP002: cannot read the file: Permission"),
        ("sub", 0o300, b"sub/:1:1: error EP002: cannot list the folder: Permission"),
        ("sub", 0o500, b"sub/model.py:1:1: error EP010: cannot create a file in its folder"),
        ("sub/model.py", 0o464, b"sub/model.py:1:1: error EP011"),
    ],
)
def test_missing_permissions_are_reported(unprivileged, rewritten, path, mode, message):
    folder, run = unprivileged
    (folder / path).chmod(mode)
    result = run("rewrite")
    (folder / path).chmod(0o700)
    assert result.returncode == 2
    assert result.stderr.startswith(message)
    assert read_files(folder) == {"model.py": rewritten, "sub/model.py": BLOCK}


def test_running_out_of_room_in_mid_write(run_epweave, tmp_path, model):
    result = run_epweave(
        "rewrite", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    )
    assert result.returncode == 2
    assert result.stderr.startswith(b"model.py:1:1: error EP010")
    assert read_files(tmp_path) == {"model.py": BLOCK}


@pytest.mark.parametrize("file_system", [{}, {"FAULT_NO_TMPFILE": "1"}], ids=["local", "network"])
@pytest.mark.parametrize("step", ["write", "fchmod", "fsync", "rename"])
def test_a_full_disk_at_any_step(
    run_epweave, tmp_path, model, rewritten, faults, file_system, step
):
    fault = {"FAULT_AT": step, "FAULT_ERRNO": str(errno.ENOSPC)}
    result = run_epweave("rewrite", env=faults | file_system | fault)
    assert result.returncode == 2
    assert b"No space left on device" in result.stderr
    assert read_files(tmp_path) == {"model.py": BLOCK}

    assert run_epweave("rewrite", env=faults | file_system).returncode == 0
    assert read_files(tmp_path) == {"model.py": rewritten}


@pytest.mark.parametrize("system", ["posix"])
@pytest.mark.parametrize("step", ["write", "fchmod", "fsync", "rename"])
def test_a_kill_leaves_at_most_a_hidden_draft(
    run_epweave, tmp_path, model, rewritten, faults, step
):
    assert run_epweave("rewrite", env=faults | {"FAULT_AT": step}).returncode == -signal.SIGKILL
    files = read_files(tmp_path)
    assert files.pop("model.py") == BLOCK
    [draft] = files
    assert Path(draft).match(".epweave-*.tmp")
    assert run_epweave("rewrite").stdout == b"Rewrote model.py\n"
    assert model.read_bytes() == rewritten


@pytest.mark.parametrize("system", ["linux"])
@pytest.mark.parametrize("step", ["write", "fchmod", "fsync", "linkat", "rename"])
def test_a_kill_at_any_step(run_epweave, tmp_path, model, rewritten, faults, step):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no unnamed files")
    assert run_epweave("rewrite", env=faults | {"FAULT_AT": step}).returncode == -signal.SIGKILL
    files = read_files(tmp_path)
    assert files.pop("model.py") == BLOCK
    # Only between its last two calls does the new file have a name of its own.
    assert list(files.values()) == ([rewritten] if step == "rename" else [])
    assert run_epweave("rewrite").stdout == b"Rewrote model.py\n"


def test_a_file_saved_meanwhile_is_not_overwritten(run_epweave, tmp_path, model, faults):
    result = run_epweave("rewrite", env=faults | {"FAULT_AT": "fsync", "FAULT_APPEND": str(model)})
    assert result.returncode == 2
    assert result.stderr.startswith(b"model.py:1:1: error EP013")
    assert read_files(tmp_path) == {"model.py": BLOCK + b"# theirs\n"}


def test_a_published_folder_is_replaced_whole(run_epweave, tmp_path, model, rewritten):
    publish = ("rewrite", "model.py", "--out", "build/copy")
    assert run_epweave(*publish).returncode == 0
    model.write_bytes(BLOCK + b"# edited\n")
    assert run_epweave(*publish).returncode == 0
    assert os.listdir(tmp_path / "build") == ["copy"]
    assert (tmp_path / "build/copy/model.py").read_bytes() == rewritten + b"# edited\n"


def test_an_oversized_file_is_refused_without_being_read(run_epweave, model):
    os.truncate(model, 64 * 2**20 + 1)
    too_little = 48 * 2**20
    result = run_epweave(
        "rewrite", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (too_little,) * 2)
    )
    assert result.returncode == 2
    assert (
        b"model.py:1:1: error EP004: the file is larger than the limit of 64 MiB" in result.stderr
    )
    assert b"EP004" in run_epweave("rewrite", "--check", "-", input=model.read_bytes()).stderr
