import pytest

from warmroute.config import ConfigError
from warmroute.config.endpoints import from_text, from_url, from_urls


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("host:8000", "http://host:8000"),
        ("HTTP://Host:8000/v1/", "http://host:8000"),
        ("https://host/team/v1", "https://host:443/team"),
        ("http://[::1]:1", "http://[::1]:1"),
    ],
)
def test_urls(text, url):
    assert from_url(text).url == url


@pytest.mark.parametrize(
    "text", ["", "ftp://h", "http://h:99999", "h:0", "http://h/a b", "h?x=1", "http://u:secret@h"]
)
def test_bad_urls(text):
    with pytest.raises(ValueError, match="URL") as raised:
        from_url(text)
    assert "secret" not in str(raised.value)


def test_one_server_twice():
    with pytest.raises(ValueError, match="twice"):
        from_urls(["h:80", "http://h/"])


def test_a_bad_entry_is_skipped_and_reported():
    found, problems = from_text(
        """endpoints:
- {name: a, address: 10.0.0.1, port: "8000", labels: {rack: 7, spot: true}}
- {address: "http://oops", port: 1}
- {address: vllm.internal, Port: 8443, scheme: https}
- {name: a, address: "::1", port: 1}
- {address: h}
""",
        "f",
    )
    assert [(e.id, e.url, e.labels) for e in found] == [
        ("default/a", "http://10.0.0.1:8000", {"rack": "7", "spot": "true"}),
        ("default/vllm.internal:8443", "https://vllm.internal:8443", {}),
    ]
    assert [problem.line for problem in problems] == [3, 5, 6]


@pytest.mark.parametrize("text", ["", "h:8000", "endpoints: 5", "endpoints: [{port: 1}]"])
def test_a_file_with_nothing_usable_is_an_error_not_an_empty_pool(text):
    with pytest.raises(ConfigError):
        from_text(text, "f")


def test_an_empty_list_is_an_empty_pool():
    assert from_text("endpoints: []", "f") == ([], [])
