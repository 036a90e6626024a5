"""A stand-in for vLLM's chat, completion and tokenize routes, with a model that recites one text.

It follows vLLM 0.32: `serving.py` of each route for the events, `detokenizer.py` for stop strings,
and transformers' `chat_template_utils.py` for a message that is continued. The model knows only
what its prompt holds, so a wrong prompt fails an assertion.
"""

import json
import re
from dataclasses import dataclass
from itertools import count

QUESTION = "Where is it?\n"
ANSWER = "\nIt is in Zürich, 日本 or 🦙.\n\nAsk  again, END of story.\n"
_TOKEN = re.compile(r" ?[A-Za-zü]+|\s+?(?= [A-Za-z])|\s+|.")
_ids = count()


def split(text):
    return _TOKEN.findall(text)


def encode(text):
    return [int.from_bytes(b"\1" + token.encode()) for token in split(text)]


def decode(ids):
    return b"".join(n.to_bytes((n.bit_length() + 7) // 8)[1:] for n in ids).decode()


@dataclass
class Reciter:
    answer: str = ANSWER
    tokens_per_event: int = 1
    trims: bool = False
    # What the template puts before an earlier answer, but not before a new one.
    preamble: str = ""
    max_model_len: int = 500
    # The limit of a chat that names none, as a model's generation config can give.
    default_max_tokens: int = 500
    # What the template puts before an answer if `enable_thinking` is false, as Qwen3's does.
    no_thinking: str = ""

    def prompt_ids(self, fields):
        if "messages" not in fields:
            prompt = fields["prompt"]
            prompt = prompt[0] if isinstance(prompt[0], str) and prompt != str(prompt) else prompt
            return encode(prompt) if isinstance(prompt, str) else prompt
        rendered = ""
        for message in fields["messages"]:
            content = message["content"]
            text = content if isinstance(content, str) else "".join(p["text"] for p in content)
            preamble = self.preamble * (message["role"] == "assistant")
            preamble += self.no_thinking * (message["role"] == "assistant")
            rendered += f"<{message['role']}>{preamble}{text.rstrip() if self.trims else text}<end>"
        if fields.get("continue_final_message"):
            assert fields["add_generation_prompt"] is False
            return encode(rendered.removesuffix("<end>"))
        thinks = fields.get("chat_template_kwargs", {}).get("enable_thinking", True)
        return encode(rendered + "<assistant>" + ("" if thinks else self.no_thinking))

    def limit(self, fields):
        default = self.default_max_tokens if "messages" in fields else 16
        return fields.get("max_completion_tokens") or fields.get("max_tokens") or default

    def refusal(self, fields):
        """The body of a 400, from `sampling_params.py`. None for a sound request."""
        least = fields.get("min_tokens", 0)
        most = min(self.limit(fields), self.max_model_len - len(self.prompt_ids(fields)))
        message = f"min_tokens must be less than or equal to max_tokens={most}, got {least}."
        return json.dumps({"error": {"message": message}}).encode() if least > most else None

    def tokenize(self, fields):
        ids = self.prompt_ids(fields)
        return {"tokens": ids, "count": len(ids), "max_model_len": self.max_model_len}

    def stream(self, fields):
        chat, ids, number = "messages" in fields, self.prompt_ids(fields), next(_ids)
        kind = "chat.completion.chunk" if chat else "text_completion"
        head = {"id": f"id-{number}", "object": kind, "created": number, "model": fields["model"]}
        options = fields.get("stream_options") or {}

        def usage(made):
            total = len(ids) + made
            return {"prompt_tokens": len(ids), "completion_tokens": made, "total_tokens": total}

        def event(text, made, finish=None, stop=None, **delta):
            content = {"delta": {**delta, "content": text}} if chat else {"text": text}
            choice = {"index": 0, **content, "finish_reason": finish, "stop_reason": stop}
            running = {"usage": usage(made)} if options.get("continuous_usage_stats") else {}
            return head | {"choices": [choice]} | running

        events = [event("", 0, role="assistant")] if chat else []
        echo = decode(ids) if fields.get("echo") and not chat else ""
        for text, made, finish, stop in self._generate(fields, ids):
            events.append(event(echo + text, made, finish, stop))
            echo = ""
        if options.get("include_usage"):
            cached = {"prompt_tokens_details": {"cached_tokens": len(ids)}}
            events.append(head | {"choices": [], "usage": usage(made) | cached})
        lines = [json.dumps(each, ensure_ascii=False, separators=(",", ":")) for each in events]
        return "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"]).encode()

    def _generate(self, fields, ids):
        chat, room = "messages" in fields, self.max_model_len - len(ids)
        said = decode(ids).split("<assistant>" if chat else QUESTION, 1)[1]
        assert self.answer.startswith(said)
        limit = fields.get("max_completion_tokens") or fields.get("max_tokens")
        limit = limit or (min(room, self.default_max_tokens) if chat else 16)
        assert 0 < limit <= room
        assert fields.get("min_tokens", 0) <= limit
        stops, keep = fields.get("stop", []), fields.get("include_stop_str_in_output")
        held = 0 if keep or not stops else max(map(len, stops)) - 1
        text, sent = "", 0
        for made, token in enumerate([*split(self.answer[len(said) :]), ""], 1):
            text += token
            if stop := next((each for each in stops if each in text), None):
                yield text[sent : text.index(stop) + len(stop) * bool(keep)], made, "stop", stop
                return
            if not token or made == limit:
                yield text[sent:], made, "length" if token else "stop", None
                return
            if made % self.tokens_per_event == 0:
                upto = max(sent, len(text) - held)
                yield text[sent:upto], made, None, None
                sent = upto


def heard(stream):
    """All that a client can tell from a stream, but for how its text was dealt into events."""
    *blocks, rest = stream.decode().split("\n\n")
    assert (blocks.pop(), rest) == ("data: [DONE]", "")
    events = [json.loads(block.removeprefix("data: ")) for block in blocks if block]
    choices = [choice for event in events for choice in event["choices"]]
    usages = [event["usage"] for event in events if not event["choices"]]
    for usage in usages:
        cached = usage.pop("prompt_tokens_details", {}).get("cached_tokens", 0)
        assert cached <= usage["prompt_tokens"]
    assert len({(e["id"], e["created"], e["object"], e["model"]) for e in events}) == 1
    return {
        "model": events[0]["model"],
        "text": "".join(c["delta"]["content"] if "delta" in c else c["text"] for c in choices),
        "roles": sum("role" in choice.get("delta", ()) for choice in choices),
        "finish": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "usage": usages,
        "running usage": any("usage" in event for event in events if event["choices"]),
    }
