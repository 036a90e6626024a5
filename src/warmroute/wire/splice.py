"""Makes the events of a continuation read as the rest of the stream that was cut."""

from dataclasses import dataclass

from warmroute.wire import sse, transcript
from warmroute.wire.body import Fields
from warmroute.wire.transcript import CannotContinue

# In the event with the finish reason, for clients that must know that one run made an answer.
_MARK = {"warmroute_continued": True}
_OTHER_WORD = "the next server wrote its last word differently"


@dataclass(frozen=True, slots=True)
class Seam:
    """Where the first part of an answer ends."""

    head: Fields
    chat: bool
    # The answer so far, without any echo of the prompt.
    text: str
    # The tokens of the client's own prompt, and of the answer so far.
    prompt_tokens: int
    output_tokens: int
    # Whether the client asked for usage at the end, and in every event.
    wants_usage: bool
    wants_running_usage: bool
    # The end of `text` that is not in the new prompt, and that the server will write again.
    repeat: str = ""
    # What would complete each stop string that the text so far has begun.
    stop_ends: tuple[str, ...] = ()
    keeps_stop: bool = False


def ending(seam: Seam, finish_reason: str | None, output_tokens: int, text: str = "") -> bytes:
    """A stream's last events. `finish_reason` is None if the client has had one."""
    events = []
    if finish_reason:
        content = {"delta": {"content": text}} if seam.chat else {"text": text}
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        events.append(seam.head | {"choices": [choice]} | _MARK)
    if seam.wants_usage:
        events.append(seam.head | {"choices": [], "usage": _counts(seam, output_tokens)})
    return b"".join(map(transcript.encode, events)) + sse.DONE


def _counts(seam: Seam, output_tokens: int) -> Fields:
    return {
        "prompt_tokens": seam.prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": seam.prompt_tokens + output_tokens,
    }


class Splice:
    """For one server's reply."""

    __slots__ = ("_held", "_new_tokens", "_repeat", "_seam", "_stop_ends", "stopped")

    def __init__(self, seam: Seam) -> None:
        # A stop string lay across the seam, where no server could see it. The stream is whole.
        self.stopped = False
        self._seam = seam
        self._repeat = seam.repeat
        self._stop_ends = seam.stop_ends
        # New text that may yet turn out to end such a stop string.
        self._held = ""
        self._new_tokens = 0

    def feed(self, events: bytes) -> bytes:
        """Takes whole events, and gives what the client is to get. Raises CannotContinue."""
        out = []
        for data in sse.payloads(events):
            if not self.stopped:
                out.append(sse.DONE if data == b"[DONE]" else self._event(transcript.decode(data)))
        return b"".join(out)

    def _event(self, event: Fields) -> bytes:
        seam = self._seam
        event |= seam.head
        if isinstance(usage := event.get("usage"), dict):
            self._correct(usage)
        if (choice := transcript.choice_of(event)) is None:
            return transcript.encode(event) if seam.wants_usage or not usage else b""
        if transcript.has_reasoning(choice):
            raise CannotContinue("the next server took the rest of the answer for reasoning")
        if usage and not seam.wants_running_usage:
            del event["usage"]
        delta, last = transcript.delta(choice), bool(choice.get("finish_reason"))
        if delta.pop("role", None) and not (last or any(delta.values())):
            return b""
        given = transcript.text_of(choice)
        text = self._watch_for_stop(self._without_repeat(given), last)
        # It has ended short of the word, unless that began the stop string which ended it.
        if (
            last
            and self._repeat.strip()
            and not transcript.stop_of(choice).startswith(self._repeat)
        ):
            raise CannotContinue(_OTHER_WORD)
        if self.stopped:
            return ending(seam, "stop", seam.output_tokens + self._new_tokens, text)
        if text != given:
            choice |= {"delta": delta | {"content": text}} if seam.chat else {"text": text}
        match choice.get("logprobs"):
            case {"text_offset": list() as offsets}:
                offsets[:] = [at + len(seam.text) for at in offsets if isinstance(at, int)]
        return transcript.encode(event | _MARK if last else event)

    def _correct(self, usage: Fields) -> None:
        seam = self._seam
        if isinstance(new_tokens := usage.get("completion_tokens"), int):
            self._new_tokens = new_tokens
        usage |= _counts(seam, seam.output_tokens + self._new_tokens)
        # The new prompt was longer than the client's, and more of it may have been cached.
        if isinstance(details := usage.get("prompt_tokens_details"), dict):
            room = seam.prompt_tokens
            for name in ("cached_tokens", "created_cache_tokens"):
                if isinstance(count := details.get(name), int):
                    details[name] = min(count, room)
                    room -= details[name]

    def _without_repeat(self, text: str) -> str:
        shared = 0
        while shared < len(text) and self._repeat.startswith(text[shared], shared):
            shared += 1
        self._repeat = self._repeat[shared:]
        if shared < len(text):
            if self._repeat.strip():
                raise CannotContinue(_OTHER_WORD)
            self._repeat = ""
        return text[shared:]

    def _watch_for_stop(self, text: str, last: bool) -> str:
        text, self._held = self._held + text, ""
        if found := [end for end in self._stop_ends if text.startswith(end)]:
            self.stopped = True
            return min(found, key=len) if self._seam.keeps_stop else ""
        self._stop_ends = tuple(end for end in self._stop_ends if end.startswith(text))
        if self._stop_ends and not last:
            self._held = text
            return ""
        return text
