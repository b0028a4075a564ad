import secrets
import socket

import uvicorn
from mcp.server import MCPServer

server = MCPServer("bookings", log_level="WARNING")


@server.tool()
def book(room: str) -> str:
    """Book a room."""
    with open("bookings.txt", "a") as file:
        print(room, file=file)
    return secrets.token_hex(4)


@server.tool()
def free_rooms(floor: int) -> int:
    """Count the free rooms."""
    return secrets.randbelow(50)


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="warning")).run([listener])
