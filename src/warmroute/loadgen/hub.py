"""Fetches the data sets that inference-perf knows by name, through Hugging Face's cache."""

from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from warmroute.config.document import printable
from warmroute.loadgen.request_spec import BenchError, missing_extra
from warmroute.loadgen.schema import Data

TIMEOUT_SECONDS = 15


class Published(NamedTuple):
    repository: str
    # Of the files that match, only the first is taken. It holds thousands of rows.
    pattern: str


_BY_TYPE = {
    "shareGPT": Published(
        "anon8231489123/ShareGPT_Vicuna_unfiltered", "ShareGPT_V3_unfiltered_cleaned_split.json"
    ),
    "cnn_dailymail": Published("abisee/cnn_dailymail", "3.0.0/train-*.parquet"),
    # inference-perf reads these two only from a file. These are the sets that they come from.
    "billsum_conversations": Published("FiscalNote/billsum", "*train-*.parquet"),
    "infinity_instruct": Published("BAAI/Infinity-Instruct", "7M/train-*.parquet"),
}


def published(data: Data) -> Published:
    if data.type != "visionarena":
        return _BY_TYPE[data.type]
    spec = data.visionarena
    return Published(spec.hf_dataset_name, spec.hf_data_files or f"*{spec.hf_split}-*.parquet")


def fetch(wanted: Published) -> str:
    """The file's path. One that is in the cache needs no network. Raises BenchError."""
    repository, pattern = wanted
    by_hand = (
        f'get "{pattern}"{" (one such file is enough)" * ("*" in pattern)} from the Hugging Face'
        f' data set "{repository}", and name it in the config as data.path.'
    )
    try:
        import huggingface_hub as hub
    except ImportError:
        raise BenchError(f"{missing_extra('downloads need')}\nOr {by_hand}") from None
    with suppress(OSError, ValueError):
        # The library refuses a cached repository that lacks any file asked for, so ask for none.
        cached = hub.snapshot_download(
            repository, repo_type="dataset", local_files_only=True, ignore_patterns="*"
        )
        folder = Path(cached)
        if name := _first((str(file.relative_to(folder)) for file in folder.rglob("*")), pattern):
            return str(folder / name)
    try:
        # Unlike the library's other calls, this one fails at once when there is no network.
        files = hub.dataset_info(repository, timeout=TIMEOUT_SECONDS).siblings or ()
        if name := _first((file.rfilename for file in files), pattern):
            return hub.hf_hub_download(repository, name, repo_type="dataset")
        why = "it has no such file"
    except hub.errors.GatedRepoError:
        why = "it is gated; accept its terms, and set HF_TOKEN"
    except Exception as error:  # The library passes on those of its HTTP client too.
        why = printable(str(error).partition("\n")[0] or type(error).__name__, 200)
    raise BenchError(f'cannot download "{repository}": {why}\nInstead, {by_hand}')


def _first(names: Iterable[str], pattern: str) -> str:
    return min((name for name in names if fnmatch(name, pattern)), default="")
