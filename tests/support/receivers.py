"""Receivers of notifications, on loopback: a webhook and a mail server."""

import email
import email.policy
import json
import socketserver
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler

from tests.support.cli import read_up_to


class _Receiver(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class Webhook(_Receiver):
    """Keeps what is posted, by path. Paths in `refusing` get an error, and those in `hanging` no answer."""

    def __init__(self):
        self.posts, self.refusing, self.hanging = defaultdict(list), set(), set()
        self.released = threading.Event()
        super().__init__(_Post)

    def url(self, path):
        return f"json://127.0.0.1:{self.port}/{path}?rto=600"

    def lines(self, path):
        return [line for post in self.posts[path] for line in post["message"].splitlines()]

    def close(self):
        self.released.set()
        super().close()


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        hook, path = self.server, self.path.strip("/")
        is_refused, hangs = path in hook.refusing, path in hook.hanging
        hook.posts[path].append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if hangs:
            hook.released.wait()
            return
        self.send_response(500 if is_refused else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class MailServer(_Receiver):
    def __init__(self):
        self.mails = []
        super().__init__(_Smtp)
        self.url = f"mailto://127.0.0.1:{self.port}?from=cluster@example.org&to=ana@example.org"


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                text = read_up_to(self.rfile, b".\r\n")
                self.server.mails.append(email.message_from_bytes(text, policy=email.policy.default))
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")
