"""What dejarun's adapters for gRPC, ZeroMQ and aiohttp share with its capture of sockets and locks. Not public."""

from dejarun._boundaries.concurrency.locks import in_order
from dejarun._boundaries.network.exchanges import Untaped, begin_chore
from dejarun._boundaries.network.names import taping
from dejarun._boundaries.subprocess.watching import named_by_libraries
from dejarun._seal.tripwires.drivers import taped_zeromq_sockets

__all__ = ["Untaped", "begin_chore", "in_order", "named_by_libraries", "taped_zeromq_sockets", "taping"]
