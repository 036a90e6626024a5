"""The Dockerfile, built by buildah over a Debian base, and its programs run in a chroot."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests import processes
from tests.harness import PROMPT
from tests.real.servers import REAL

BASE = REAL / "debian"
pytestmark = pytest.mark.skipif(
    not (shutil.which("buildah") and BASE.is_dir() and os.geteuid() == 0),
    reason="needs root, buildah, and the base that `make test-image` makes",
)


class Buildah:
    """With a store of its own."""

    def __init__(self, folder):
        self.command = ["buildah", "--root", folder / "root", "--runroot", folder / "run"]

    def __call__(self, *arguments):
        done = subprocess.run([*self.command, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout.strip()

    def settings(self, image):
        return json.loads(self("inspect", "--type=image", image))["OCIv1"]["config"]

    def run(self, image, *arguments, entrypoint=None):
        """The command for it. The image's addresses are replaced by loopback."""
        loopback = [f"--env=WARMROUTE_{name}=127.0.0.1" for name in ("HOST", "METRICS_HOST")]
        program = entrypoint or self.settings(image)["Entrypoint"]
        container = self("from", "--pull-never", image)
        return ["run", "--isolation=chroot", *loopback, container, "--", *program, *arguments]


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    buildah = Buildah(tmp_path_factory.mktemp("images"))
    base = buildah("from", "scratch")
    buildah("add", base, BASE, "/")
    buildah("config", "--env", "PATH=/usr/local/bin:/usr/bin:/bin", base)
    buildah("commit", "--rm", base, "debian-base")
    # So that pip trusts what this machine trusts.
    flags = ["--volume", "/etc/ssl/certs:/etc/ssl/certs:ro", "--isolation=chroot", "--layers"]
    flags += ["--pull-never", "--build-arg", "BASE=localhost/debian-base"]
    try:
        buildah("build", *flags, "--tag=router", processes.ROOT)
        buildah("build", *flags, "--tag=picker", "--target=epp", processes.ROOT)
        yield buildah
    finally:
        buildah("rm", "--all")
        buildah("rmi", "--all", "--force")


@contextmanager
def started(buildah, image, *arguments):
    metrics = processes.free_port()
    command = buildah.run(image, *arguments, "--metrics-port", metrics, "--drain-delay=0")
    with processes.running([*buildah.command, *command]) as program:
        try:
            yield program.wait_for(f"http://127.0.0.1:{metrics}/readyz", 60)
        finally:  # buildah passes this on to the program, which is outside its process group.
            program.process.send_signal(signal.SIGTERM)
            program.process.wait(30)


def test_the_image_listens_everywhere_is_not_root_and_has_every_serving_extra(buildah):
    assert {"WARMROUTE_HOST=*", "WARMROUTE_METRICS_HOST=*"} <= {*buildah.settings("router")["Env"]}
    script = "import os, lightkube, redis, tokenizers, zmq; print(os.getuid())"
    assert buildah(*buildah.run("router", "-c", script, entrypoint=["python"])) == "65532"


def test_the_image_routes_with_several_workers(buildah):
    port = processes.free_port()
    with processes.fleet(1) as fleet:
        flags = ["serve", "--port", port, "--workers=2", "--endpoints", *fleet.urls]
        with started(buildah, "router", *flags):
            assert b" the sun" in processes.fetch(f"http://127.0.0.1:{port}/v1/completions", PROMPT)


def test_the_picker_s_image_takes_only_flags_and_serves_envoy_by_tls(buildah):
    port = processes.free_port()
    with processes.fleet(1) as fleet:
        flags = ["--grpc-port", port, "--grpc-health-port", processes.free_port()]
        with (
            started(buildah, "picker", *flags, "--endpoints", *fleet.urls),
            processes.envoy(port, edit=processes.with_tls_to_picker) as envoy,
        ):
            assert b" the sun" in processes.fetch(envoy.url + "/v1/completions", PROMPT)
