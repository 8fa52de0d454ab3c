"""An HTTP server on loopback that answers as a test tells it to."""

import contextlib
import http.server
import re
import threading


def ranged(request, data, **headers):
    """The answer of an honest server."""
    asked = request.headers.get("Range") or request.headers.get("x-ms-range") or ""
    if (match := re.fullmatch(r"bytes=(\d+)-(\d*)", asked)) is None:
        return 200, headers, data
    start, stop = int(match[1]), min(int(match[2] or len(data)) + 1, len(data))
    if start >= stop:
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
    return 206, headers, data[start:stop]


@contextlib.contextmanager
def scripted_server(answer, tls=None):
    """`answer(request)` returns status, headers and body, or None if it dealt with the request.

    Yields the server, with its `endpoint` and the headers of the requests it has `seen`.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self.headers)
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (result := answer(self)) is None:
                return
            status, headers, body = result
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(body)

        do_HEAD = do_CONNECT = do_PUT = do_POST = do_DELETE = do_GET

        def log_message(self, *arguments):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.seen = []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
