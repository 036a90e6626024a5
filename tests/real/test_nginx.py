"""Behind nginx with a read timeout of 15 s, a stream that is silent for 60 s ends whole."""

import asyncio
import getpass
import grp
import os
from types import SimpleNamespace

from tests import processes
from tests.harness import STREAM_HEAD, chunk
from tests.proxy.test_keep_alives import CHAT, END, MESSAGES, RESPONSES, TEXT, answer, text_by_sdk

NGINX = processes.ROOT / ".real/nginx/bin/nginx"
CONFIG = """
user {user} {group}; daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off; client_body_temp_path t; proxy_temp_path t;
  fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  server {{
    listen 127.0.0.1:{port};
    location / {{ proxy_pass {url}; proxy_http_version 1.1; proxy_read_timeout 15s; }}
  }}
}}
"""
PATHS = (CHAT, TEXT, MESSAGES, RESPONSES)
SILENT_SECONDS = 60
# How many of its three writes the engine makes before it falls silent.
SILENCES = {"before its head": 0, "in its prefill": 1, "in mid-answer": 2}


async def texts_behind_nginx(lab, folder, writes, **options):
    async def script(request, reader, writer):
        first, rest = answer(request.start.split()[1])
        pieces = STREAM_HEAD, chunk(first), chunk(rest) + END
        writer.write(b"".join(pieces[:writes]))
        await asyncio.sleep(SILENT_SECONDS)
        writer.write(b"".join(pieces[writes:]))

    server = await lab.scripted(script)
    router = await lab.router(server, health_interval=1, **options)
    port, group = processes.free_port(), grp.getgrgid(os.getgid()).gr_name
    folder.mkdir()
    text = CONFIG.format(user=getpass.getuser(), group=group, port=port, url=router.url)
    (folder / "nginx.conf").write_text(text)
    with processes.running([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        await asyncio.to_thread(nginx.wait_until, lambda: processes.listens(port))
        front = SimpleNamespace(url=f"http://127.0.0.1:{port}")
        asked = (text_by_sdk(front, path) for path in PATHS)
        return await asyncio.gather(*asked, return_exceptions=True)


async def test_a_silent_stream_ends_whole_on_each_api(lab, tmp_path):
    without, *kept_alive = await asyncio.gather(
        texts_behind_nginx(lab, tmp_path / "without", 1, keep_alive_interval=0),
        *(texts_behind_nginx(lab, tmp_path / name, writes) for name, writes in SILENCES.items()),
    )
    assert dict(zip(SILENCES, kept_alive, strict=True)) == {s: ["ab"] * 4 for s in SILENCES}
    assert [error.status_code for error in without] == [504] * 4
