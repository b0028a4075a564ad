"""What the requests of a service share, and how each request keeps to its own tape even so."""

from functools import cache

from dejarun._engine.seam import diversions
from dejarun._patching.import_hook import patch_when_imported
from dejarun._service import first_use
from dejarun._service.shared import batches, langgraph, mcp, queues, waits, workers


@cache
def install() -> None:
    diversions.append(batches.guard)
    waits.patch_locks()
    queues.install()
    patch_when_imported("concurrent.futures.thread", workers.patch_executor)
    patch_when_imported("anyio._backends._asyncio", waits.patch_anyio_locks)
    patch_when_imported("anyio._backends._asyncio", workers.patch_anyio)
    patch_when_imported("mcp.client.session", mcp.patch_session)
    patch_when_imported("langgraph.checkpoint.sqlite", langgraph.patch_saver)
    patch_when_imported("langgraph.checkpoint.sqlite.aio", langgraph.patch_async_saver)
    first_use.install()
