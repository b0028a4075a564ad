"""gRPC, WebSocket, SMTP and ZeroMQ servers on loopback. Each counts what reaches it."""

import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import websockets
import zmq
from websockets.sync.server import serve


class OtherServers(ExitStack):
    """Attributes: `env`, their ports; `heard`, the messages that they got."""

    def __init__(self):
        super().__init__()
        self.heard = []
        self.env = {"GRPC": self._grpc(), "WS": self._websocket(), "SMTP": self._smtp(), "ZMQ": self._zeromq()}

    def _answer(self, message):
        self.heard.append(message)
        return message.upper()

    def _serve(self, server):
        thread = threading.Thread(target=server.serve_forever, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(server.shutdown)
        return server.socket.getsockname()[1]

    def _grpc(self):
        methods = {
            "One": grpc.unary_unary_rpc_method_handler(lambda request, _: self._answer(request)),
            "Many": grpc.unary_stream_rpc_method_handler(lambda request, _: iter([self._answer(request)] * 2)),
        }
        server = grpc.server(
            self.enter_context(ThreadPoolExecutor(2)), [grpc.method_handlers_generic_handler("shop", methods)]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.callback(lambda: server.stop(None).wait())
        return port

    def _websocket(self):
        def echo(connection):
            with suppress(websockets.ConnectionClosed):
                for message in connection:
                    connection.send(self._answer(message))

        return self._serve(serve(echo, "127.0.0.1", 0))

    def _smtp(self):
        answer = self._answer

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                with suppress(OSError):
                    self.wfile.write(b"220 ready\r\n")
                    for line in self.rfile:
                        self.wfile.write(b"250 " + answer(line))

        server = self.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
        server.daemon_threads = True
        return self._serve(server)

    def _zeromq(self):
        context = zmq.Context()
        sock = context.socket(zmq.REP)
        port = sock.bind_to_random_port("tcp://127.0.0.1")

        def reply():
            with sock, suppress(zmq.ContextTerminated):
                while True:
                    sock.send(self._answer(sock.recv()))

        threading.Thread(target=reply, daemon=True).start()
        self.callback(context.term)
        return port
