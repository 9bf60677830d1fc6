"""The story's outside world, on loopback: a database's page of statistics, and a name server that can fall silent."""

import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dns.message
import dns.rrset


class Database(ThreadingHTTPServer):
    running_queries = 12

    class Stats(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"running_queries": self.server.running_queries}).encode())

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Stats)


class NameServer(socketserver.UDPServer):
    works = True

    class Answers(socketserver.BaseRequestHandler):
        def handle(self):
            data, socket = self.request
            if self.server.works:
                answer = dns.message.make_response(dns.message.from_wire(data))
                answer.answer.append(dns.rrset.from_text(answer.question[0].name, 0, "IN", "A", "127.0.0.1"))
                socket.sendto(answer.to_wire(), self.client_address)

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Answers)


def started(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
