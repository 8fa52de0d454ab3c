"""An HTTP server on loopback that answers as a test tells it to."""

import contextlib
import http.server
import threading


@contextlib.contextmanager
def scripted_server(answer):
    """`answer(request)` returns status, headers and body, or None if it dealt with the request.

    Yields the server, with its `endpoint` and the headers of the requests it has `seen`.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self.headers)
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

        do_HEAD = do_CONNECT = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.endpoint, server.seen = f"http://127.0.0.1:{server.server_port}", []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
