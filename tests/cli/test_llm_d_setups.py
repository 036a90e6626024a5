"""The flags, variables and pods of llm-d's charts and guides."""

import asyncio
import json
import socket
import ssl
import urllib.request
from unittest import mock

import pytest
import trustme

from tests import processes
from tests.cli.test_commands import run
from tests.harness import PROMPT, config, until
from tests.proxy.test_disaggregation import address, prefills
from warmroute.app import supervisor
from warmroute.cli.options import serving
from warmroute.net import tls

pytestmark = pytest.mark.usefixtures("forked_commands")

SUITE = "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384"


@pytest.fixture
def authority(tmp_path):
    """With its own certificate, and one for a server, in `tmp_path`."""
    (made := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.crt")
    certificate = made.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(tmp_path / "tls.key")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    return made


def test_with_file_discovery_the_pool_s_name_is_only_a_label(tmp_path):
    listing = tmp_path / "endpoints.yaml"
    source = ("file-discovery", {"path": str(listing)})
    text = config(source, dataLayer={"discovery": {"pluginRef": "file-discovery"}})
    flags = ["--config-text", text, "--pool-name=from-file", "--pool-namespace=default"]
    no_cluster = {"KUBECONFIG": str(tmp_path / "absent")}
    with (
        processes.fleet(1, "--endpoints-file", listing),
        processes.router([], *flags, command="epp", env=no_cluster) as picker,
    ):
        assert len(picker.endpoints()) == 1
        assert b'name="from-file"' in processes.fetch(picker.admin_url + "/metrics")


async def test_a_pod_whose_metrics_source_says_https_is_checked_and_served_by_tls(
    lab, tmp_path, authority
):
    server = await lab.scripted(tls=tls.renewing(tmp_path, ["http/1.1"]))
    server.url = server.url.replace("https", "http")  # As Kubernetes gives it.
    source = {"scheme": "https", "caCertPath": str(tmp_path / "ca.crt")}
    router = await lab.router(server, config=config(("metrics-data-source", source)))
    assert (await router.post()).status == 200


async def test_tls_on_a_separate_metrics_port_leaves_requests_plain(lab, tmp_path, authority):
    metrics = await lab.scripted(tls=tls.renewing(tmp_path, ["http/1.1"]))
    source = {"scheme": "https", "port": metrics.port, "caCertPath": str(tmp_path / "ca.crt")}
    text = config(("metrics-data-source", source), "queue-scorer")
    router = await lab.router(await lab.scripted(), config=text)
    await until(lambda: metrics.checks)
    assert (await router.post()).status == 200


def handshake(port, cipher=None):
    """By TLS 1.2 if there is a `cipher`. Gives the version."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if cipher:
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers(cipher)
    with socket.create_connection(("127.0.0.1", port), 10) as raw, context.wrap_socket(raw) as ours:
        return ours.version()


def test_the_picker_takes_only_the_tls_version_that_it_is_given():
    flags = ["--secure-serving", "--tls-min-version=VersionTLS13"]
    with processes.fleet(1) as fleet, processes.router(fleet.urls, *flags, command="epp") as picker:
        assert handshake(picker.port) == "TLSv1.3"
        with pytest.raises((ssl.SSLError, ConnectionError)):
            handshake(picker.port, "ECDHE-ECDSA-AES256-GCM-SHA384")


def test_the_picker_s_cipher_suites_and_its_metrics_behind_client_certificates(tmp_path, authority):
    grpc, health, metrics = (processes.free_port() for _ in range(3))
    flags = f"""--grpc-port={grpc} --grpc-health-port={health} --metrics-port={metrics}
        --cert-path={tmp_path} --tls-cipher-suites={SUITE},TLS_AES_128_GCM_SHA256
        --metrics-cert-dir={tmp_path} --metrics-client-ca-file={tmp_path}/ca.crt"""

    def scrape(signer):
        context = ssl.create_default_context(cafile=tmp_path / "ca.crt")
        if signer:
            signer.issue_cert("prometheus").configure_cert(context)
        url = f"https://127.0.0.1:{metrics}/metrics"
        with urllib.request.urlopen(url, timeout=10, context=context) as page:
            return page.read()

    with processes.fleet(1) as fleet:
        command = [*processes.WARMROUTE, "epp", *flags.split(), "--endpoints", *fleet.urls]
        with processes.running(command) as picker:
            picker.wait_until(lambda: b"llm_d_epp" in scrape(authority))
            for signer in (None, trustme.CA()):
                with pytest.raises(OSError):
                    scrape(signer)
            assert handshake(grpc, "ECDHE-ECDSA-AES256-GCM-SHA384") == "TLSv1.2"
            with pytest.raises((ssl.SSLError, ConnectionError)):
                handshake(grpc, "ECDHE-ECDSA-AES128-GCM-SHA256")
            assert "no effect on TLS 1.3" in picker.output


@pytest.mark.parametrize("key", ["RSA", "ECDSA"])
@pytest.mark.parametrize(
    "cipher", ["AES_128_GCM_SHA256", "AES_256_CBC_SHA", "CHACHA20_POLY1305_SHA256"]
)
def test_openssl_knows_each_translated_suite(key, cipher):
    name = tls.cipher_named(f"TLS_ECDHE_{key}_WITH_{cipher}")
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).set_ciphers(name)
    assert name in [each["name"] for each in context.get_ciphers()]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("epp --tls-cipher-suites=TLS_RSA_WITH_RC4_128_SHA", "not a supported suite"),
        (f"epp --metrics-client-ca-file={__file__}", "needs --metrics-cert-dir"),
        ("sidecar --kv-connector=offloading --p2p-connector-port=7777", "offloading connector is"),
        ("sidecar --moriio-write-mode", "MoRI-IO connector"),
        ("sidecar --enable-tls=everyone", "takes prefiller"),
    ],
)
def test_what_is_not_supported_is_named(arguments, said):
    result = run(*arguments.split())
    assert result.exit_code == 2 and said in result.output


def test_the_sidecar_reads_its_pool_from_the_environment(monkeypatch):
    monkeypatch.setenv("INFERENCE_POOL", "team/llamas")
    with mock.patch("warmroute.cli.commands.sidecar.lifecycle") as lifecycle:
        monkeypatch.setattr("warmroute.app.process.prepare_to_serve", lambda: None)
        assert "403" not in run("sidecar").output
    assert lifecycle.serve.call_args.args[2].pool[:2] == ("team", "llamas")


@pytest.mark.parametrize(("flags", "used"), [([], 1), (["--enable-prefiller-sampling"], 2)])
async def test_the_sidecar_takes_the_first_prefill_server_or_samples(lab, flags, used):
    decode, *peers = [await lab.scripted(prefills) for _ in range(3)]
    port, named = processes.free_port(), ",".join(map(address, peers))
    command = ["sidecar", "--port", port, "--vllm-port", decode.port, "--peers", named, *flags]
    sidecar = lab.stack.enter_context(processes.running([*processes.WARMROUTE, *command]))

    def ask():
        url = f"http://127.0.0.1:{port}/v1/completions"
        return processes.fetch(url, PROMPT, headers={"x-prefiller-host-port": named})

    await asyncio.to_thread(
        sidecar.wait_until, lambda: ask() and sidecar.output.count("healthy") > 2
    )
    for peer in peers:
        peer.requests.clear()
    await asyncio.to_thread(lambda: [ask() for _ in range(30)])
    assert [bool(peer.requests) for peer in peers] == [True, used == 2]


@pytest.mark.parametrize("workers", [1, 2])
def test_it_serves_and_routes_over_ipv6(workers):
    port, metrics = processes.free_port(), processes.free_port()
    with processes.fleet(1, "--host", "::1") as fleet:
        flags = f"--host ::1 --metrics-host ::1 --port {port} --metrics-port {metrics}".split()
        flags += ["--workers", workers, "--endpoints", *fleet.urls]
        with processes.running([*processes.WARMROUTE, "serve", *flags]) as router:
            router.wait_for(f"http://[::1]:{metrics}/readyz").wait_for(
                f"http://[::1]:{port}/health"
            )
            answer = processes.fetch(f"http://[::1]:{port}/v1/completions", PROMPT)
            assert json.loads(answer)["choices"]


def test_a_star_asks_for_both_address_families(monkeypatch):
    """Nothing is bound, since tests listen only on loopback. To asyncio, "" means both."""
    settings = serving.settings(None, None, host="*", metrics_host="*")
    assert (settings.host, settings.metrics_host) == ("", "")
    monkeypatch.setattr(socket, "create_server", create := mock.Mock())
    for has_ipv6, family in ((True, socket.AF_INET6), (False, socket.AF_INET)):
        monkeypatch.setattr(socket, "has_dualstack_ipv6", mock.Mock(return_value=has_ipv6))
        supervisor._listen(settings.host, 8080, "--port", shared=True)
        asked = create.call_args.kwargs
        assert (asked["family"], asked["dualstack_ipv6"]) == (family, has_ipv6)
