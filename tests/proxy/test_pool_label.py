import re
from unittest import mock

import pytest

from warmroute.backends import kubernetes
from warmroute.cli.options.discovery import read_pool


@pytest.mark.parametrize(("pool_name", "label"), [("llamas", "llamas"), ("", "warmroute")])
async def test_the_pool_label_follows_the_pool_name(lab, monkeypatch, pool_name, label):
    monkeypatch.setattr(kubernetes, "PoolWatch", lambda *_: mock.AsyncMock())
    unset = ["endpoints_dns", "endpoint_selector", "endpoint_target_ports", "pool_namespace"]
    pool = read_pool(dict.fromkeys([*unset, "pool_group"], "") | {"pool_name": pool_name})
    router = await lab.router(pool=pool)
    page = (await router.get("/metrics", admin=True)).body.decode()
    assert set(re.findall(r'[{,]name="(.*?)"', page)) == {label}
