"""Just enough of an editor to type into the language server."""

import itertools
import json
import queue
import subprocess
import sys
import threading

from waiting import PATIENCE_S, until

CAPABILITIES = {
    "textDocument": {"codeLens": {}, "inlayHint": {}, "hover": {"contentFormat": ["markdown"]}},
    "notebookDocument": {"synchronization": {}},
    "workspace": {"codeLens": {"refreshSupport": True}, "inlayHint": {"refreshSupport": True}},
}


class Editor:
    def __init__(self, folder, command=(sys.executable, "-m", "floplens", "serve")):
        self.diagnostics = {}
        self.statuses = []
        self.progress = []
        self.numbers = itertools.count(2)
        self._replies = queue.Queue()
        self._writing = threading.Lock()
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        threading.Thread(target=self._listen, daemon=True).start()
        folders = [{"uri": folder.as_uri(), "name": "work"}]
        self.ask("initialize", processId=None, workspaceFolders=folders, capabilities=CAPABILITIES)
        self.tell("initialized")

    def close(self):
        with self.server:
            try:
                self.ask("shutdown")
                self.tell("exit")
                self.server.wait(30)
            finally:
                self.server.kill()

    def configure(self, **settings):
        self.tell("workspace/didChangeConfiguration", settings={"floplens": settings})

    def file_changed(self, path):
        self.tell("workspace/didChangeWatchedFiles", changes=[{"uri": path.as_uri(), "type": 2}])

    def counts_started(self):
        self.ask("floplens/targets", wait=True)  # all that was sent before it has then been handled
        return sum(status["busy"] for status in self.statuses)

    def ask(self, method, **params):
        self._send({"id": next(self.numbers), "method": method, "params": params or None})
        reply = self._replies.get(timeout=PATIENCE_S)
        assert "error" not in reply, reply
        return reply.get("result")

    def start(self, method, **params):
        """A request whose answer nobody waits for."""
        self._send({"id": "unheard", "method": method, "params": params})

    def tell(self, method, **params):
        self._send({"method": method, "params": params})

    def _send(self, message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        with self._writing:
            self.server.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            self.server.stdin.flush()

    def _listen(self):
        stream, length = self.server.stdout, 0
        for header in stream:
            if header.lower().startswith(b"content-length:"):
                length = int(header.split(b":")[1])
            elif not header.strip():
                self._receive(json.loads(stream.read(length)))
        self._replies.put({"error": "the server has gone"})

    def _receive(self, message):
        method, params = message.get("method"), message.get("params")
        if method is None:
            if message["id"] != "unheard":
                self._replies.put(message)
        elif method == "floplens/progress":
            self.progress.append(params)
        elif method == "textDocument/publishDiagnostics":
            self.diagnostics[params["uri"]] = params["diagnostics"]
        elif method == "floplens/status":
            self.statuses.append(params)
        elif "id" in message and self.server.poll() is None:
            self._send({"id": message["id"], "result": None})


class Buffer:
    """An open file. Its lines are named by a piece of their text."""

    def __init__(self, editor, path):
        self.editor, self.path, self.uri = editor, path, path.as_uri()
        self.document = {"uri": self.uri}
        self.text = path.read_text(encoding="utf-8")
        opened = {**self.document, "languageId": "python", "version": 1, "text": self.text}
        editor.tell("textDocument/didOpen", textDocument=opened)

    def type(self, old, new):
        assert old in self.text
        self.set(self.text.replace(old, new, 1))

    def set(self, text):
        self.text = text
        document = {**self.document, "version": next(self.editor.numbers)}
        self.editor.tell("textDocument/didChange", textDocument=document, contentChanges=[{"text": text}])

    def save(self):
        self.path.write_text(self.text, encoding="utf-8")
        self.editor.tell("textDocument/didSave", textDocument=self.document)

    def close(self):
        self.editor.tell("textDocument/didClose", textDocument=self.document)

    def settled(self):
        """Its lenses, once they are up to date."""

        def current():
            titles = [lens["command"]["title"] for lens in self.ask("codeLens") if lens.get("command")]
            is_due = any(word in title for title in titles for word in ("stale", "Count"))
            return not is_due and not self.editor.statuses[-1]["busy"] and titles

        return until(current)

    def counted(self, words="FLOPs", piece="class Net"):
        return until(lambda: words in (lens := self.lens(piece)) and "stale" not in lens and lens)

    def line(self, piece):
        return next(number for number, line in enumerate(self.text.split("\n")) if piece in line)

    def span(self, piece):
        return {end: {"line": self.line(piece), "character": 0} for end in ("start", "end")}

    def ask(self, method, **params):
        return self.editor.ask(f"textDocument/{method}", textDocument=self.document, **params)

    def request(self, method, **params):
        return self.editor.ask(f"floplens/{method}", uri=self.uri, **params)

    def hint(self, piece):
        return " ".join(
            hint["label"].removeprefix("→ ") for hint in self.ask("inlayHint", range=self.span(piece))
        )

    def lens(self, piece):
        lenses = [lens for lens in self.ask("codeLens") if lens["range"]["start"]["line"] == self.line(piece)]
        lenses = [
            lens if lens.get("command") else self.editor.ask("codeLens/resolve", **lens) for lens in lenses
        ]
        return " | ".join(lens["command"]["title"] for lens in lenses)

    def hover(self, piece):
        found = self.ask("hover", position=self.span(piece)["start"])
        return found["contents"]["value"] if found else ""

    def diagnostics(self):
        return self.editor.diagnostics.get(self.uri, [])
