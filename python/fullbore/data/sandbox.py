"""Runs chat templates in processes of their own, which have limits of time and memory.

Jinja's sandbox keeps a template away from Python's objects, but not from endless loops or huge strings. The
two sides exchange lines of JSON: the setup, then a line of conversations, and a line back for each of them.
"""

import contextlib
import functools
import json
import queue
import resource
import signal
import subprocess
import sys
from typing import Any

from tokenizers import Tokenizer

from fullbore.data.documents import Conversation
from fullbore.errors import RunError, UserError
from fullbore.tokenizer import TokenizerFiles

Rendered = tuple[str, list[tuple[int, int]]]  # The text, and the spans of characters that are answers.

MAX_SECONDS = 20.0  # Of processor time for one conversation, so that a busy machine changes nothing.
MAX_BYTES = 1 << 30
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from fullbore.data.sandbox import serve; serve()"


class Sandboxes:
    """Any number of threads may render at once. Each takes an idle process, or starts one."""

    def __init__(self, files: TokenizerFiles, tokenizer: Tokenizer) -> None:
        self._files, self._tokenizer = files, tokenizer
        self._started: list[subprocess.Popen[str]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[str]] = queue.SimpleQueue()

    def render(self, conversations: list[Conversation]) -> list[Rendered]:
        if not conversations:
            return []
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            process = self._start(conversations[0].place)
        _send(process, [[one.messages, one.tools, one.prompt_messages] for one in conversations])
        rendered = [self._receive(process, one.place) for one in conversations]
        self._idle.put(process)
        return rendered

    def stop(self) -> None:
        """Ends what is being rendered, which frees the threads that wait for it."""
        for process in self._started:
            process.kill()

    def close(self) -> None:
        for process in self._started:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()
            process.wait()

    def _start(self, place: str) -> "subprocess.Popen[str]":
        templates = self._files.chat_templates()
        if "default" not in templates:
            raise UserError(
                f"{place}: messages need a chat template, and {self._files.origin} has none. Give "
                "--tokenizer that of an instruction-tuned model, or a folder with chat_template.jinja."
            )
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        setup = [MAX_SECONDS, templates, self._files.special_tokens(), added]
        # In a session of its own it gets no Ctrl-C. It ends when its input does.
        process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._started.append(process)
        _send(process, setup)
        return process

    def _receive(self, process: "subprocess.Popen[str]", place: str) -> Rendered:
        assert process.stdout is not None
        culprit = f"{place}: the chat template of {self._files.origin}"
        line = process.stdout.readline()
        if not line.endswith("\n"):
            if process.wait() == -signal.SIGPROF:
                raise UserError(f"{culprit} takes more than {MAX_SECONDS:g} seconds.")
            raise RunError(f"{culprit} ran in a process that ended with code {process.returncode}.")
        reply = json.loads(line)
        if "error" in reply:
            raise UserError(f"{culprit} fails: {reply['error']}.")
        return reply["text"], reply["spans"]


def _send(process: "subprocess.Popen[str]", value: Any) -> None:
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # Receiving says why it ended.
        print(json.dumps(value), file=process.stdin, flush=True)


def serve() -> None:
    from fullbore.data.chat import ChatTemplate

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _limit_memory()
    seconds, templates, special_tokens, added = json.loads(sys.stdin.readline())
    compiled = functools.cache(lambda name: ChatTemplate(templates[name], special_tokens, added))
    for line in sys.stdin:
        for messages, tools, prompt_messages in json.loads(line):
            # Its signal kills, so it also ends what no Python handler could interrupt, such as 9**9**9.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                template = compiled(
                    "tool_use" if tools is not None and "tool_use" in templates else "default"
                )
                text, spans = template.apply(messages, tools, prompt_messages)
                text.encode()  # Refuses half a character.
                reply: dict[str, Any] = {"text": text, "spans": spans}
            except Exception as error:  # A template can cause any.
                reply = {"error": _explain(error)}
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(reply), flush=True)


def _limit_memory() -> None:
    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + MAX_BYTES
    with contextlib.suppress(ValueError):  # The user's own limit is lower.
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"it needs more than {MAX_BYTES >> 30} GiB of memory"
    words = "".join(letter if letter.isprintable() else " " for letter in str(error)[:300]).rstrip(". ")
    return f"{words} (its line {error.lineno})" if hasattr(error, "lineno") else words
